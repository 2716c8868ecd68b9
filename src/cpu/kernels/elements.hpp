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

// Calls body(i, offset) for each element, in a loop of its own where they are adjacent.
template <class Body>
FOURGE_INLINE void for_each_element(int count, int64_t stride, const Body& body) {
  if (stride == 1) {
    for (int i = 0; i < count; ++i) body(i, i);
  } else {
    for (int i = 0; i < count; ++i) body(i, i * stride);
  }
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

// Of kLanes adjacent elements.
template <class Element>
FOURGE_INLINE Floats load_values(const Element* at) {
  if constexpr (sizeof(Element) == 1) {
    std::array<uint16_t, kLanes> halves;
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) halves[lane] = at[lane].bits;
    return values_of<Element>(Simd::load_halves(&halves));
  } else {
    return values_of<Element>(sizeof(Element) == 2 ? Simd::load_halves(at) : load<Words>(at));
  }
}

template <class Element>
FOURGE_INLINE void read_elements(const Element* from, int64_t stride, int count, float* to) {
  int i = 0;
  for (; stride == 1 && i + kLanes <= count; i += kLanes) store(to + i, load_values(from + i));
#pragma GCC unroll 1
  for (; i < count; ++i) to[i] = from[i * stride].value();
}

template <class Element>
FOURGE_INLINE void write_elements(const float* __restrict from, int count, Element* __restrict to,
                                  int64_t stride) {
  for_each_element(count, stride, [&](int i, int64_t at) { to[at] = Element::from(from[i]); });
}

}  // namespace fourge::cpu::FOURGE_ISA
