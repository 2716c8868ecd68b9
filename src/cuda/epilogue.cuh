// The arithmetic between a tensor core's sums and the output, for every kernel family.
#pragma once

#include "cuda/product.hpp"
#include "cuda/scale_window.cuh"
#include "format/activation.hpp"

namespace fourge::gpu {

// A weight row's global scale and bias. They are read before the main loop, which hides the latency,
// and not touched until after it.
class RowAffine {
 public:
  RowAffine() = default;

  FOURGE_DEVICE RowAffine(const Product& product, int batch, int row) {
    const fourge_tensor& bias = product.bias;
    row = min(row, static_cast<int>(product.w.rows) - 1);
    const int64_t at = element_index(bias, bias.batches == 1 ? 0 : batch, 0, row);
    scale_ = global_scale(product.w, batch, row);
    if (bias.type == FOURGE_FP32) {
      bias_bits_ = static_cast<const uint32_t*>(bias.data)[at];
    } else if (bias.type != FOURGE_NONE) {
      asm volatile("ld.global.u16 %0, [%1];"
                   : "=r"(bias_bits_)
                   : "l"(static_cast<const uint16_t*>(bias.data) + at)
                   : "memory");
    }
  }

  FOURGE_DEVICE float scale() {
    pin(scale_);
    return scale_;
  }

  FOURGE_DEVICE float bias(fourge_type type) {
    pin(bias_bits_);
    const auto low = static_cast<uint16_t>(bias_bits_);
    return type == FOURGE_FP32   ? float_of(bias_bits_)
           : type == FOURGE_BF16 ? Bf16{low}.value()
                                 : Fp16{low}.value();
  }

 private:
  float scale_;
  uint32_t bias_bits_ = 0;
};

// One special-function instruction where the accurate form takes two; within 5e-4 of the value.
struct QuickSigmoid {
  static FOURGE_DEVICE float weigh(float value, float half_argument) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(half_argument));
    const float half = 0.5F * value;
    return fmaf(half, half_argument, half);
  }
};

}  // namespace fourge::gpu
