// The types that store each element on its own, with any strides: the plain and the 8-bit ones.
#pragma once

#include "format/tensor.hpp"

namespace fourge::cpu::FOURGE_ISA {

// An 8-bit code, read as Bf16 and its kin are. Its scales are not applied.
template <class Format>
struct Code {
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

template <class Element>
FOURGE_INLINE void read_elements(const Element* __restrict from, int64_t stride, int count,
                                 float* __restrict to) {
  for_each_element(count, stride, [&](int i, int64_t at) { to[i] = from[at].value(); });
}

}  // namespace fourge::cpu::FOURGE_ISA
