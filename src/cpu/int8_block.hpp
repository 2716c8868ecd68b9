// The CPU's w4a8 operand. It is the same for every instruction set.
#pragma once

#include <array>

#include "format/tensor.hpp"

namespace fourge::cpu {

// Kernels walk along K in runs of 16 elements: a block, or half of one of MXFP4's.
inline constexpr int kRun = 16;

// Doubled, E2M1's values are integers within 12 of zero; dot products want them unsigned.
inline constexpr int kWeightOffset = 12;

// 16 activations as integers times a step, which is a power of two.
//
// A dot product with the unsigned weights starts from `origin`: the bits of a float whose last place
// is worth half a step. Read as a float, the integer sum is then already converted and scaled, and
// subtracting `excess` removes both the origin and what the weights' offset added.
struct Int8Block {
  std::array<int8_t, kRun> values;
  uint32_t origin;
  float excess;

  // Four bytes of weights expand to their low nibbles, then to their high ones.
  static FOURGE_INLINE constexpr int position_of(int element) {
    return element / 8 * 8 + element % 2 * 4 + element % 8 / 2;
  }

  // The origin is 1.5 x 2^23 half steps, so sums of either sign keep its exponent.
  static constexpr uint32_t kStepToOrigin = 22U << 23 | 1U << 22;

  // The smallest step that brings the block's largest magnitude_bits(), `peak`, within 127.
  static FOURGE_INLINE float step_for(uint32_t peak) {
    return float_of((larger((peak + 0x1FFFF) >> 23, 8U) - 6) << 23);
  }

  [[nodiscard]] FOURGE_INLINE float step() const { return float_of(origin - kStepToOrigin); }

  // Steps cover all but the ends of fp32's range, so few tokens need a global scale.
  static FOURGE_INLINE float global_scale_for(uint32_t token_peak) {
    if (token_peak >= kInfinityBits) return float_of(kNanBits);
    if (token_peak > bits_of(0x1p100F)) return 0x1p32F;
    return token_peak < bits_of(0x1p-90F) ? 0x1p-32F : 1;
  }
};

// Rounded up so that every row is aligned as the C API asks.
FOURGE_INLINE int64_t int8_row_bytes(int64_t columns) {
  return round_up(columns / kRun * static_cast<int64_t>(sizeof(Int8Block)), 16);
}

FOURGE_INLINE Int8Block* int8_row(const fourge_tensor& t, int64_t batch, int64_t row) {
  return reinterpret_cast<Int8Block*>(static_cast<uint8_t*>(t.data) +
                                      (batch * t.rows + row) * int8_row_bytes(t.columns));
}

}  // namespace fourge::cpu
