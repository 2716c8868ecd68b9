// The product for operands of any type, strides and size, on sm_80 and later.
#pragma once

#include "cuda/product.hpp"
#include "cuda/runtime.hpp"

namespace fourge::gpu::universal {

// It multiplies x and w as they stand, in TF32, and ignores precision, smooth and split_tokens.
void launch_product(const Queue& queue, const Product& product);

}  // namespace fourge::gpu::universal
