#pragma once

#include "cuda/plan.hpp"
#include "cuda/product.hpp"
#include "cuda/runtime.hpp"

namespace fourge::gpu::sm90 {

// For bf16, fp16 and FP8 (the w4a8 operand too), each in a translation unit of its own.
template <fourge_type Operand>
void launch_product(const Queue& queue, const Plan& plan, const Product& product, char* workspace);

}  // namespace fourge::gpu::sm90
