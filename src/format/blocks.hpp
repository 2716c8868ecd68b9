// How a block of values becomes codes and a scale. Each step is one correctly rounded fp32
// operation, so every back end gives the same bytes; host code must not be built with contraction.
#pragma once

#include "format/minifloat.hpp"
#include "fourge/fourge.h"

namespace fourge {

struct Nvfp4 {
  using Element = E2M1;
  using Scale = E4M3;

  // `amax` covers finite values only.
  static FOURGE_INLINE float global_scale(float amax) {
    return larger(amax / (E2M1::kMax * E4M3::kMax), 0x1p-100F);
  }

  static FOURGE_INLINE uint32_t scale_for(float amax, float global) {
    return E4M3::encode(larger(amax / (E2M1::kMax * global), 0x1p-9F));
  }
};

template <class ElementType>
struct Microscaling {
  using Element = ElementType;
  using Scale = E8M0;

  static FOURGE_INLINE float global_scale(float /*amax*/) { return 1; }

  // A mantissa above that of the element's largest value needs the next power of two.
  static FOURGE_INLINE uint32_t scale_for(float amax, float global) {
    constexpr uint32_t kMantissa = 0x007FFFFF;
    const uint32_t largest = bits_of(Element::kMax);
    const uint32_t binades = (largest >> 23) - 127;
    const uint32_t bits = magnitude_bits(amax / global);
    const uint32_t exponent = larger((bits + kMantissa - (largest & kMantissa)) >> 23, binades) - binades;
    return bits >= kInfinityBits ? E8M0::kNan - 1 : exponent;
  }
};

using Mxfp4 = Microscaling<E2M1>;

// FP8 has only a global scale. A value that is not finite becomes NaN.
template <class ElementType>
class Fp8Encoder {
 public:
  using Element = ElementType;

  static FOURGE_INLINE float global_scale(float amax) { return larger(amax / Element::kMax, 0x1p-100F); }

  FOURGE_INLINE explicit Fp8Encoder(float global)
      : reciprocal_(global > 0 && is_finite(global) ? smaller(1 / global, kLargestFloat)
                                                    : float_of(kNanBits)) {}

  [[nodiscard]] FOURGE_INLINE float reciprocal() const { return reciprocal_; }
  [[nodiscard]] FOURGE_INLINE uint32_t code(float value) const {
    return is_finite(value) ? Element::encode(value * reciprocal_) : Element::kNan;
  }

 private:
  float reciprocal_;
};

template <class Format>
class BlockEncoder {
 public:
  // `peak` is the largest magnitude_bits() in the block. A global scale that is not positive and
  // finite gives NaN, since a GPU cannot refuse it without stalling.
  FOURGE_INLINE BlockEncoder(uint32_t peak, float global)
      : usable_(peak < kInfinityBits && global > 0 && is_finite(global)),
        scale_(usable_ ? Format::scale_for(float_of(peak), global) : Format::Scale::kNan),
        reciprocal_(smaller(1 / (Format::Scale::decode(scale_) * global), kLargestFloat)) {}

  [[nodiscard]] FOURGE_INLINE uint8_t scale() const { return static_cast<uint8_t>(scale_); }
  [[nodiscard]] FOURGE_INLINE bool usable() const { return usable_; }
  [[nodiscard]] FOURGE_INLINE float reciprocal() const { return reciprocal_; }
  [[nodiscard]] FOURGE_INLINE uint32_t code(float value) const {
    return Format::Element::encode(value * reciprocal_) &
           -static_cast<uint32_t>(usable_);  // a mask vectorizes
  }

 private:
  bool usable_;
  uint32_t scale_;
  float reciprocal_;
};

// A token's global scale in w4a4, where an absent or zero `input_scale` asks for a dynamic one.
template <class Format>
FOURGE_INLINE float token_scale(const float* input_scale, float amax) {
  return input_scale != nullptr && *input_scale != 0 ? *input_scale : Format::global_scale(amax);
}

FOURGE_INLINE float decode_scale(fourge_type format, uint32_t byte) {
  return format == FOURGE_NVFP4 ? E4M3::decode(byte) : E8M0::decode(byte);
}

// The first product is exact, so the value is rounded once.
FOURGE_INLINE float dequantize(uint32_t code, float scale, float global) {
  return E2M1::decode(code) * scale * global;
}

}  // namespace fourge
