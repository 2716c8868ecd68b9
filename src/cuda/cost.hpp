#pragma once

#include "cuda/plan.hpp"

namespace fourge::gpu {

// How long a plan would take, for choosing between plans.
float estimate_microseconds(const Device& device, const Plan& plan, const fourge_tensor& w);

}  // namespace fourge::gpu
