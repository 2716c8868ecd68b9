// Estimates, in microseconds, for routing that is uniform.
#pragma once

#include "cuda/moe/plan.hpp"

namespace fourge::gpu {

// For one projection, whose blocks take one of `units`: pairs or tokens.
float estimate_pairs(const Device& device, const Projection& plan, const ExpertInput& input, int units);
float estimate_groups(const Device& device, const MoePlan& plan, const MoeCall& call);

}  // namespace fourge::gpu
