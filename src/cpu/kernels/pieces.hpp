// Row-wise work goes a piece at a time through fp32 on the stack, whatever the type and strides.
#pragma once

#include <array>

#include "cpu/int8_block.hpp"
#include "cpu/simd/simd.hpp"

namespace fourge::cpu::FOURGE_ISA {

// One run for each lane, so that the encoders work on kLanes blocks at once.
inline constexpr int kPiece = kRun * kLanes;

struct alignas(64) Piece : std::array<float, kPiece> {
  FOURGE_INLINE void fill_from(int first, float value) {
    for (int i = first; i < kPiece; ++i) (*this)[i] = value;
  }
};

// Up to kPiece adjacent elements of a row; whole blocks, in a quantized tensor.
struct Span {
  int64_t batch, row, column;
  int count;
};

template <class Body>
FOURGE_INLINE void for_each_span(const fourge_tensor& t, int64_t batch, int64_t row, const Body& body) {
  for (int64_t column = 0; column < t.columns; column += kPiece) {
    body(Span{batch, row, column, static_cast<int>(smaller<int64_t>(t.columns - column, kPiece))});
  }
}

// Calls body(span), in a copy of its own for the count that nearly all spans have.
template <int kUsual, class Body>
FOURGE_INLINE void with_usual_count(const Span& span, const Body& body) {
  if (span.count == kUsual) return body(Span{span.batch, span.row, span.column, kUsual});
  body(span);
}

// The scale bytes of a span, by run.
class SpanScales {
 public:
  FOURGE_INLINE SpanScales(const fourge_tensor& t, const Span& span)
      : row_(row_scales(t, span.batch, span.row)),
        first_run_(span.column / kRun),
        shift_(t.block > kRun ? 1 : 0) {}

  FOURGE_INLINE uint8_t& operator[](uint32_t run) const {
    return row_[scale_offset((first_run_ + run) >> shift_)];
  }

 private:
  uint8_t* row_;
  uint32_t first_run_;
  int shift_;
};

// A piece in a 4-bit or 8-bit format.
struct alignas(64) EncodedPiece {
  std::array<uint8_t, kPiece> codes;       // 4-bit codes take the first half
  std::array<uint8_t, kLanes> run_scales;  // a block of 32 has its scale twice
};

void decode_fp4(const EncodedPiece& encoded, fourge_type format, float global, Piece& piece);

// From a tensor of any type. The rest of the piece is zero.
void read_piece(const fourge_tensor& t, const Span& span, Piece& piece);
// From a plain or 8-bit tensor, without its scales.
void read_span(const fourge_tensor& t, const Span& span, float* values);
// To a plain tensor.
void write_span(const float* values, const fourge_tensor& t, const Span& span);
// Rounds kPiece values as a tensor of that plain type would.
void round_piece(fourge_type plain, float* values);

// The largest magnitude_bits() among the values added, leaving out those from `limit` up.
class Peak {
 public:
  static constexpr uint32_t kOfAll = kSignBit;
  static constexpr uint32_t kOfFinite = kInfinityBits;

  FOURGE_INLINE explicit Peak(uint32_t limit) : limit_(limit) {}

  FOURGE_INLINE void add(Words values) {
    const Words magnitudes = values & ~kSignBit;
    lanes_ = larger(lanes_, magnitudes < limit_ ? magnitudes : 0);
  }

  FOURGE_INLINE void add(const Piece& piece) {
    for (int at = 0; at < kPiece; at += kLanes) add(load<Words>(&piece[at]));
  }

  [[nodiscard]] FOURGE_INLINE uint32_t bits() const {
    uint32_t peak = 0;
    for (int lane = 0; lane < kLanes; ++lane) peak = larger(peak, lanes_[lane]);
    return peak;
  }

 private:
  Words lanes_{};
  uint32_t limit_;
};

// Raises a maximum that threads share. A NaN counts as the largest value.
FOURGE_INLINE void raise_atomically(float* maximum, float value) {
  float known = 0;
  __atomic_load(maximum, &known, __ATOMIC_RELAXED);
  while (magnitude_bits(known) <= kInfinityBits && !(value <= known) &&
         !__atomic_compare_exchange(maximum, &known, &value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

}  // namespace fourge::cpu::FOURGE_ISA
