// From a plan's run-time choices to a kernel's template arguments.
#pragma once

#include <utility>

#include "cuda/configs.hpp"
#include "cuda/elements.cuh"

namespace fourge::gpu {

template <template <int> class Choice, int Count, Family... Families, class Body>
void with_choice(int config, fourge_type format, const Body& body) {
  const auto visit = [&]<int Index>() {
    constexpr Family kFamily = Choice<Index>::kValue.family;
    if constexpr (((kFamily == Families) || ...)) {
      if (Index != config) return;
      if (format == FOURGE_NVFP4) return body.template operator()<Choice<Index>, Nvfp4>();
      if (format == FOURGE_MXFP4) return body.template operator()<Choice<Index>, Mxfp4>();
      if constexpr (kFamily == Family::kWgmma) body.template operator()<Choice<Index>, Dense>();
    }
  };
  [&]<int... Index>(std::integer_sequence<int, Index...>) { (visit.template operator()<Index>(), ...); }
  (std::make_integer_sequence<int, Count>{});
}

// These call body.operator()<Choice, Format>() for a config of one of the `Families`.
template <Family... Families, class Body>
void with_dense_config(int config, fourge_type format, const Body& body) {
  with_choice<DenseChoice, kConfigs.size(), Families...>(config, format, body);
}

template <Family... Families, class Body>
void with_moe_config(int config, fourge_type format, const Body& body) {
  with_choice<MoeChoice, kMoeConfigs.size(), Families...>(config, format, body);
}

}  // namespace fourge::gpu
