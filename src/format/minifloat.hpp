// The narrow floating-point types. Encoding rounds to nearest, ties to even.
#pragma once

#include "format/scalar.hpp"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace fourge {

// The unsigned part of a binary format with subnormals, without branches so that loops vectorize.
template <int MantissaBits, int MinExponent>
struct Magnitude {
  static constexpr int kDropped = 23 - MantissaBits;
  static constexpr uint32_t kSmallestNormal = static_cast<uint32_t>(127 + MinExponent) << 23;

  // Adding a power of two whose last place is the format's step lets the FPU do the rounding.
  static FOURGE_INLINE uint32_t encode(float magnitude) {
    const uint32_t binade = larger(bits_of(magnitude) & kInfinityBits, kSmallestNormal);
    const uint32_t rounder = binade + (static_cast<uint32_t>(kDropped) << 23);
    const uint32_t steps = bits_of(magnitude + float_of(rounder)) - rounder;
    return steps + ((binade - kSmallestNormal) >> kDropped);
  }

  static FOURGE_INLINE float decode(uint32_t code) {
    const float above = float_of((code << kDropped) + kSmallestNormal);
    return code >> MantissaBits != 0 ? above * 0.5F : above - float_of(kSmallestNormal);
  }
};

// Saturates. It has no NaN, so its input must not be one.
struct E2M1 {
  static constexpr float kMax = 6;

  static FOURGE_INLINE uint32_t encode(float value) {
    const uint32_t limited = smaller(magnitude_bits(value), bits_of(kMax));
    return Magnitude<1, 0>::encode(float_of(limited)) | (bits_of(value) >> 31 << 3);
  }

  static FOURGE_INLINE float decode(uint32_t code) {
    return float_of(bits_of(Magnitude<1, 0>::decode(code & 7)) | ((code & 8) << 28));
  }
};

// Saturates.
struct E4M3 {
  static constexpr float kMax = 448;
  static constexpr uint32_t kNan = 0x7F;

  static FOURGE_INLINE uint32_t encode(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(value));
    return pair;
#else
    const uint32_t limited = smaller(magnitude_bits(value), bits_of(kMax));
    const uint32_t code = Magnitude<3, -6>::encode(float_of(limited)) | (bits_of(value) >> 31 << 7);
    return magnitude_bits(value) > kInfinityBits ? kNan : code;
#endif
  }

  static FOURGE_INLINE float decode(uint32_t code) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(code)));
    return __half2float(__ushort_as_half(static_cast<uint16_t>(pair)));
#else
    const uint32_t bits = bits_of(Magnitude<3, -6>::decode(code & 0x7F)) | ((code & 0x80) << 24);
    return float_of((code & 0x7F) == kNan ? kNanBits : bits);
#endif
  }
};

// Saturates, so its infinities are only ever decoded.
struct E5M2 {
  static constexpr float kMax = 57344;
  static constexpr uint32_t kNan = 0x7F;

  static FOURGE_INLINE uint32_t encode(float value) {
    const uint32_t limited = smaller(magnitude_bits(value), bits_of(kMax));
    const uint32_t code = Magnitude<2, -14>::encode(float_of(limited)) | (bits_of(value) >> 31 << 7);
    return magnitude_bits(value) > kInfinityBits ? kNan : code;
  }

  static FOURGE_INLINE float decode(uint32_t code) {
    const uint32_t magnitude = code & 0x7F;
    const uint32_t bits =
        magnitude >= 0x7C ? magnitude << 21 | kInfinityBits : bits_of(Magnitude<2, -14>::decode(magnitude));
    return float_of(bits | ((code & 0x80) << 24));
  }
};

struct E8M0 {
  static constexpr uint32_t kNan = 0xFF;

  static FOURGE_INLINE float decode(uint32_t code) {
    constexpr uint32_t kSubnormalHalf = 0x00400000;  // 2^-127
    return float_of(code == kNan ? kNanBits : larger(code << 23, kSubnormalHalf));
  }
};

struct Bf16 {
  uint16_t bits;

  static FOURGE_INLINE Bf16 from(float value) {
    const uint32_t wide = bits_of(value);
    const uint32_t rounded = wide + 0x7FFF + (wide >> 16 & 1);
    return {static_cast<uint16_t>((magnitude_bits(value) > kInfinityBits ? kNanBits : rounded) >> 16)};
  }

  [[nodiscard]] FOURGE_INLINE float value() const { return float_of(static_cast<uint32_t>(bits) << 16); }
};

struct Fp16 {
  uint16_t bits;

  static FOURGE_INLINE Fp16 from(float value) {
#ifdef __CUDA_ARCH__
    return {__half_as_ushort(__float2half_rn(value))};
#else
    const uint32_t limited = smaller(magnitude_bits(value), bits_of(65536.0F));  // encodes as infinity
    const uint32_t code = Magnitude<10, -14>::encode(float_of(limited)) | (bits_of(value) >> 31 << 15);
    return {static_cast<uint16_t>(magnitude_bits(value) > kInfinityBits ? 0x7E00 : code)};
#endif
  }

  [[nodiscard]] FOURGE_INLINE float value() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t code = bits & 0x7FFFU;
    const uint32_t wide =
        code >= 0x7C00 ? code << 13 | kInfinityBits : bits_of(Magnitude<10, -14>::decode(code));
    return float_of(wide | ((bits & 0x8000U) << 16));
#endif
  }
};

struct Fp32 {
  float number;

  static FOURGE_INLINE Fp32 from(float value) { return {value}; }
  [[nodiscard]] FOURGE_INLINE float value() const { return number; }
};

}  // namespace fourge
