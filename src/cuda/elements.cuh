// The element types that tensor cores multiply, and how 4-bit codes are expanded into them.
//
// Each type has an `Entry`: what a kernel looks up for one block scale and combines with the
// block's codes. make_entry(s) yields weights of code x s, which must be at most 6 x 2^kTopExponent.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "cuda/primitives.cuh"
#include "format/blocks.hpp"

namespace fourge::gpu {

// A code's magnitude bits, moved to the bottom of a 16-bit float's exponent, are its value x
// 2^(1 - bias), subnormal included. One multiplication then applies the scale, exactly.
template <class Pair, int ExponentBits>
struct SixteenBit {
  using Entry = uint32_t;
  static constexpr int kBytes = 2;
  static constexpr int kTopExponent = 1;

  static FOURGE_DEVICE uint32_t pack(float low, float high) {
    if constexpr (ExponentBits == 8) {
      return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    } else {
      return bit_cast<uint32_t>(__floats2half2_rn(low, high));
    }
  }

  static FOURGE_DEVICE Entry make_entry(float scale) {
    const float lifted = scale * power_of_two((1 << (ExponentBits - 1)) - 2);
    return pack(lifted, lifted);
  }

  // pairs[i] gets codes i and i + 4 of the word, which is the cheapest order.
  static FOURGE_DEVICE void expand_word(uint32_t word, Entry scale, uint32_t (&pairs)[4]) {
    // Two pairs share one merge of signs and magnitudes, if their bits do not meet.
    constexpr int kPartner = ExponentBits == 8 ? 1 : 2;
    constexpr uint32_t kBothSigns = kSigns | kSigns >> 4 * kPartner;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int skipped = half * (3 - kPartner);
      const uint32_t magnitudes = half == 0 ? word >> kDrop : word << (4 * (3 - kPartner) - kDrop);
      const uint32_t merged = select_bits(kBothSigns, word << 4 * skipped, magnitudes);
      pairs[3 - skipped] = apply(merged, scale);
      pairs[3 - skipped - kPartner] = apply(merged << 4 * kPartner, scale);
    }
  }

  // The two codes of one byte, in their own order.
  static FOURGE_DEVICE uint32_t expand_byte(uint32_t byte, Entry scale) {
    constexpr uint32_t kToTopNibbles = 0x01001000;
    return apply(select_bits(kSigns, byte * kToTopNibbles, byte * (kToTopNibbles >> kDrop)), scale);
  }

 private:
  static constexpr int kDrop = ExponentBits - 2;
  static constexpr uint32_t kSigns = 0x80008000;

  static FOURGE_DEVICE uint32_t apply(uint32_t placed, Entry scale) {
    const uint32_t tiny = placed & (kSigns | 0x70007000 >> kDrop);
    return bit_cast<uint32_t>(__hmul2(bit_cast<Pair>(tiny), bit_cast<Pair>(scale)));
  }
};

using Bf16Element = SixteenBit<__nv_bfloat162, 8>;
using Fp16Element = SixteenBit<__half2, 5>;

// A block's eight magnitudes times its scale are eight bytes, from which `prmt` picks four at once.
struct Fp8Element {
  using Entry = uint2;
  static constexpr int kBytes = 1;
  static constexpr int kTopExponent = 6;

  static FOURGE_DEVICE uint32_t pack(float a, float b, float c, float d) {
    return __nv_fp8x4_e4m3(float4{a, b, c, d}).__x;
  }

  static FOURGE_DEVICE Entry make_entry(float scale) {
    const auto product = [&](int code) { return E2M1::decode(code) * scale; };
    return {pack(product(0), product(1), product(2), product(3)),
            pack(product(4), product(5), product(6), product(7))};
  }

  // Codes 0 to 3 and 4 to 7 of the word.
  static FOURGE_DEVICE void expand_word(uint32_t word, Entry products, uint32_t& first, uint32_t& second) {
    constexpr uint32_t kSigns = 0x80808080;
    const uint32_t magnitudes = word & 0x77777777;
    const uint32_t high = __dp2a_lo(magnitudes, 0x0100U, 0U);  // a shift by 16 that spares the busy ALU
    first = select_bits(kSigns, permute_bytes(word << 4, word, 0x5140),
                        permute_bytes(products.x, products.y, magnitudes));
    second = select_bits(kSigns, permute_bytes(word << 4, word, 0x7362),
                         permute_bytes(products.x, products.y, high));
  }
};

// In place of a 4-bit format: weights that have the element type already.
struct Dense {};

template <fourge_type Type>
using ElementOf = std::conditional_t<Type == FOURGE_BF16, Bf16Element,
                                     std::conditional_t<Type == FOURGE_FP16, Fp16Element, Fp8Element>>;

}  // namespace fourge::gpu
