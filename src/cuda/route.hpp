// From router logits to each token's experts and weights.
#pragma once

#include "cuda/runtime.hpp"

namespace fourge::gpu {

void route(const Queue& queue, const fourge_route_args& args);

}  // namespace fourge::gpu
