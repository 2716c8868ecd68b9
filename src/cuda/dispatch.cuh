// From a plan's run-time choices to a kernel's template arguments.
#pragma once

#include <utility>

#include "cuda/configs.hpp"
#include "format/blocks.hpp"

namespace fourge::gpu {

// Calls body.operator()<Index, Format>() for one of the wgmma configs, or one of the others.
template <bool Wgmma, class Body>
void with_config_and_format(int config, fourge_type format, const Body& body) {
  const auto visit = [&]<int Index>() {
    if constexpr ((kConfigs[Index].family == Family::kWgmma) == Wgmma) {
      if (Index != config) return;
      format == FOURGE_NVFP4 ? body.template operator()<Index, Nvfp4>()
                             : body.template operator()<Index, Mxfp4>();
    }
  };
  [&]<int... Index>(std::integer_sequence<int, Index...>) { (visit.template operator()<Index>(), ...); }
  (std::make_integer_sequence<int, kConfigs.size()>{});
}

}  // namespace fourge::gpu
