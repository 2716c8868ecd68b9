// From a plan's run-time choices to a kernel's template arguments.
#pragma once

#include <utility>

#include "cuda/configs.hpp"
#include "cuda/elements.cuh"

namespace fourge::gpu {

// Calls body.operator()<Index, Format>() for one of the wgmma configs, or one of the 16-bit mma.sync ones.
template <bool Wgmma, class Body>
void with_config_and_format(int config, fourge_type format, const Body& body) {
  const auto visit = [&]<int Index>() {
    constexpr Family kFamily = kConfigs[Index].family;
    if constexpr (kFamily != Family::kUniversal && (kFamily == Family::kWgmma) == Wgmma) {
      if (Index != config) return;
      if (format == FOURGE_NVFP4) return body.template operator()<Index, Nvfp4>();
      if (format == FOURGE_MXFP4) return body.template operator()<Index, Mxfp4>();
      if constexpr (Wgmma) body.template operator()<Index, Dense>();
    }
  };
  [&]<int... Index>(std::integer_sequence<int, Index...>) { (visit.template operator()<Index>(), ...); }
  (std::make_integer_sequence<int, kConfigs.size()>{});
}

}  // namespace fourge::gpu
