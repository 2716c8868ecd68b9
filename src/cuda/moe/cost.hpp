// Which way a mixture of experts is quickest. The host cannot see the routing, so it is taken as uniform.
#pragma once

#include "cuda/moe/plan.hpp"

namespace fourge::gpu {

// Of the Hopper kernels, whether this one has the tiles for the experts' loads.
bool suits_load(const KernelConfig& config, const MoeCall& call);

// Whether most experts that have tokens have one tile of them.
bool fits_one_tile(const KernelConfig& config, const MoeCall& call);

// Of the weights that `routing` reaches.
float active_megabytes(const fourge_tensor& w, const fourge_routing& routing);

float estimate_microseconds(const MoePlan& plan, const MoeCall& call);

}  // namespace fourge::gpu
