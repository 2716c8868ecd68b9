// Row-wise work goes a piece at a time through fp32 on the stack, whatever the type and strides.
#pragma once

#include <array>

#include "cpu/int8_block.hpp"
#include "cpu/simd/simd.hpp"

namespace fourge::cpu::FOURGE_ISA {

// One run for each lane, so that the encoders work on kLanes blocks at once.
inline constexpr int kPiece = kRun * kLanes;

struct alignas(64) Piece : std::array<float, kPiece> {};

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

// From a tensor of any type. The rest of the piece is zero.
Piece read_piece(const fourge_tensor& t, const Span& span);
// To a plain tensor.
void write_span(const float* values, const fourge_tensor& t, const Span& span);

// The largest magnitude_bits() in a row, of all its values or of the finite ones.
uint32_t row_peak(const fourge_tensor& t, int64_t batch, int64_t row);
uint32_t finite_row_peak(const fourge_tensor& t, int64_t batch, int64_t row);

struct Fp4Piece {
  std::array<uint8_t, kPiece / 2> codes;
  std::array<uint32_t, kLanes> run_scales;  // bytes, a lane each; a block of 32 has its scale twice
};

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

// `format` gives the type and the block.
Fp4Piece encode_fp4(const Piece& piece, const fourge_tensor& format, float global);
Piece decode_fp4(const Fp4Piece& encoded, const fourge_tensor& format, float global);

// Quantizes a plain row to every `stride`-th block, and returns its global scale.
float encode_int8_row(const fourge_tensor& t, int64_t batch, int64_t row, Int8Block* blocks, int64_t stride);

}  // namespace fourge::cpu::FOURGE_ISA
