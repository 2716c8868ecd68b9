// A matrix product as the kernels see it.
#pragma once

#include "format/tensor.hpp"

namespace fourge::gpu {

// `x` is the prepared operand. Its global scale, if it has one, multiplies each token.
struct Product : fourge_linear_args {
  bool split_tokens;  // each token is two adjacent rows of x, whose results are added
};

// The w4a8 operand is E4M3 with one scale a token. Within each group of 256 columns, the four-byte
// unit 16t + v is stored at 4v + t, so that lane t of a quad multiplies 64 adjacent weights.
struct W4a8 {
  static constexpr int kGroup = 256;
  // A token's largest value becomes a power of two, which Hopper's short FP8 sums add exactly.
  static constexpr float kPeak = 256;

  static FOURGE_INLINE int64_t row_bytes(int64_t columns) { return round_up(columns, kGroup); }
};

FOURGE_INLINE int block_at(const fourge_tensor& t, int column) {
  return t.block == 16 ? column / 16 : column / 32;
}

// Whether 16-byte accesses can reach every row of a plain or 8-bit tensor.
FOURGE_INLINE bool has_aligned_rows(const fourge_tensor& t) {
  const int64_t steps = (t.rows > 1 ? t.row_stride : 0) | (t.batches > 1 ? t.batch_stride : 0);
  return t.column_stride == 1 &&
         (reinterpret_cast<uintptr_t>(t.data) | steps * element_bytes(t.type)) % 16 == 0;
}

// Whether Hopper's copy engine can too: it moves whole 16-byte chunks, with strides under 2^40 bytes.
FOURGE_INLINE bool can_map(const fourge_tensor& t) {
  const auto fits = [](int64_t size, int64_t stride) {
    return size == 1 || (stride > 0 && stride < int64_t{1} << 38);
  };
  return has_aligned_rows(t) && t.columns * element_bytes(t.type) % 16 == 0 && fits(t.rows, t.row_stride) &&
         fits(t.batches, t.batch_stride);
}

// Whether 16-byte accesses can reach 4-bit codes and their scales.
FOURGE_INLINE bool has_aligned_codes(const fourge_tensor& t) {
  return t.columns % 32 == 0 &&
         (reinterpret_cast<uintptr_t>(t.data) | reinterpret_cast<uintptr_t>(t.scales)) % 16 == 0;
}

}  // namespace fourge::gpu
