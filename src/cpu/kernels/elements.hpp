// The types that store each element on its own, with any strides: the plain and the 8-bit ones.
#pragma once

#include <type_traits>

#include "cpu/simd/simd.hpp"
#include "format/tensor.hpp"

namespace fourge::cpu::FOURGE_ISA {

// An 8-bit code, read as Bf16 and its kin are. Its scales are not applied.
template <class Format>
struct Code {
  using Type = Format;
  uint8_t bits;

  [[nodiscard]] FOURGE_INLINE float value() const { return Format::decode(bits); }
};

// Each calls body(data), with a pointer of the tensor's own element type.
template <class Body>
FOURGE_INLINE void with_plain_data(const fourge_tensor& t, const Body& body) {
  if (t.type == FOURGE_BF16) return body(static_cast<Bf16*>(t.data));
  if (t.type == FOURGE_FP16) return body(static_cast<Fp16*>(t.data));
  body(static_cast<Fp32*>(t.data));
}

template <class Body>
FOURGE_INLINE void with_data(const fourge_tensor& t, const Body& body) {
  if (is_plain(t.type)) return with_plain_data(t, body);
  if (is_e5m2(t.type)) return body(static_cast<Code<E5M2>*>(t.data));
  body(static_cast<Code<E4M3>*>(t.data));
}

// The value of the element in each lane's low bits.
template <class Element, class Set = Simd>
FOURGE_INLINE Floats values_of(Words bits) {
  if constexpr (std::is_same_v<Element, Fp32>) {
    return as_floats(bits);
  } else if constexpr (std::is_same_v<Element, Bf16>) {
    return as_floats(bits << 16);
  } else if constexpr (!std::is_same_v<Element, Fp16>) {
    return map_lanes(bits & 0xFF, [](uint32_t code) { return Element::Type::decode(code); });
  } else if constexpr (Set::kHasFp16) {
    return Set::fp16_values(bits);
  } else {
    return map_lanes(bits, [](uint32_t code) { return Fp16{static_cast<uint16_t>(code)}.value(); });
  }
}

// Bf16::from() in each word's high half. Vectorized by the compiler, it takes twice the instructions.
FOURGE_INLINE Words bf16_high_halves(Floats values) {
  const Words bits = as_words(values);
  return values != values ? kNanBits : bits + 0x7FFF + (bits >> 16 & 1);  // NOLINT(misc-redundant-expression)
}

FOURGE_INLINE Floats round_to_bf16(Floats values) { return as_floats(bf16_high_halves(values) & 0xFFFF0000); }

// Of kLanes adjacent elements.
template <class Element>
FOURGE_INLINE Floats load_values(const Element* at) {
  if constexpr (sizeof(Element) == 1) {
    std::array<uint16_t, kLanes> halves;
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) halves[lane] = at[lane].bits;
    return values_of<Element>(Simd::load_high_halves(&halves) >> 16);
  } else if constexpr (std::is_same_v<Element, Fp16>) {
    return values_of<Element>(Simd::load_high_halves(at) >> 16);
  } else {
    return as_floats(std::is_same_v<Element, Bf16> ? Simd::load_high_halves(at) : load<Words>(at));
  }
}

template <class Element>
FOURGE_INLINE void read_elements(const Element* from, int64_t stride, int count, float* to) {
  const int whole = stride == 1 ? count - count % kLanes : 0;
#pragma GCC unroll 4
  for (int i = 0; i < whole; i += kLanes) store(to + i, load_values(from + i));
#pragma GCC unroll 1
  for (int i = whole; i < count; ++i) to[i] = from[i * stride].value();
}

template <class Element>
FOURGE_INLINE void write_elements(const float* __restrict from, int count, Element* __restrict to,
                                  int64_t stride) {
  if (std::is_same_v<Element, Bf16> && stride == 1 && count % kLanes == 0) {
    for (int i = 0; i < count; i += kLanes)
      Simd::store_high_halves(to + i, bf16_high_halves(load<Floats>(from + i)));
  } else if (stride == 1) {
    for (int i = 0; i < count; ++i) to[i] = Element::from(from[i]);
  } else {
    for (int i = 0; i < count; ++i) to[i * stride] = Element::from(from[i]);
  }
}

}  // namespace fourge::cpu::FOURGE_ISA
