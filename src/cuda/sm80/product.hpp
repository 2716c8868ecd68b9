#pragma once

#include "cuda/plan.hpp"
#include "cuda/product.hpp"
#include "cuda/runtime.hpp"

namespace fourge::gpu::sm80 {

// For bf16 and fp16, each in a translation unit of its own.
template <fourge_type Operand>
void launch_product(const Queue& queue, const Plan& plan, Product product, char* workspace);

}  // namespace fourge::gpu::sm80
