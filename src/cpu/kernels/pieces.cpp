#include "cpu/kernels/pieces.hpp"

#include "cpu/kernels/elements.hpp"

namespace fourge::cpu::FOURGE_ISA {
namespace {

void read_fp4(const fourge_tensor& t, const Span& span, Piece& piece) {
  EncodedPiece encoded{};
  memcpy(encoded.codes.data(), row_codes(t, span.batch, span.row) + span.column / 2, span.count / 2);
  const SpanScales scales(t, span);
  for (int run = 0; run < span.count / kRun; ++run) encoded.run_scales[run] = scales[run];
  decode_fp4(encoded, t.type, global_scale(t, span.batch, span.row), piece);
}

void read_eight_bit(const fourge_tensor& t, const Span& span, Piece& piece) {
  read_span(t, span, piece.data());
  if (is_mxfp8(t.type)) {
    const SpanScales scales(t, span);
    for (int at = 0; at < span.count; at += kLanes) {
      store(&piece[at], load<Floats>(&piece[at]) * E8M0::decode(scales[at / kRun]));
    }
  }
  const float global = global_scale(t, span.batch, span.row);
  for (int i = 0; i < span.count; ++i) piece[i] *= global;
}

void read_int8(const fourge_tensor& t, const Span& span, Piece& piece) {
  const Int8Block* blocks = int8_row(t, span.batch, span.row) + span.column / kRun;
  const float global = global_scale(t, span.batch, span.row);
  for (int run = 0; run < span.count / kRun; ++run) {
    for (int i = 0; i < kRun; ++i) {
      const auto value = static_cast<float>(blocks[run].values[Int8Block::position_of(i)]);
      // Rounding may have carried the largest floats over the top.
      piece[run * kRun + i] =
          larger(smaller(value * blocks[run].step() * global, kLargestFloat), -kLargestFloat);
    }
  }
}

}  // namespace

void decode_fp4(const EncodedPiece& encoded, fourge_type format, float global, Piece& piece) {
  std::array<uint32_t, kPiece> codes;
  for (size_t i = 0; i < kPiece / 2; ++i) {
    codes[2 * i] = encoded.codes[i];
    codes[2 * i + 1] = encoded.codes[i] >> 4U;
  }
  std::array<float, kLanes> scales;
#pragma GCC unroll 1
  for (int run = 0; run < kLanes; ++run) scales[run] = decode_scale(format, encoded.run_scales[run]);
  for (int at = 0; at < kPiece; at += kLanes) {
    // In dequantize()'s order, so that the value is rounded once.
    store(&piece[at], Simd::e2m1(load<Words>(&codes[at])) * scales[at / kRun] * global);
  }
}

void read_piece(const fourge_tensor& t, const Span& span, Piece& piece) {
  if (is_plain(t.type)) {
    read_span(t, span, piece.data());
  } else if (is_fp4(t.type)) {
    read_fp4(t, span, piece);
  } else if (is_eight_bit(t.type)) {
    read_eight_bit(t, span, piece);
  } else {
    read_int8(t, span, piece);
  }
  piece.fill_from(span.count, 0);
}

void read_span(const fourge_tensor& t, const Span& span, float* values) {
  const int64_t first = element_index(t, span.batch, span.row, span.column);
  with_data(t, [&](const auto* data) { read_elements(data + first, t.column_stride, span.count, values); });
}

void write_span(const float* values, const fourge_tensor& t, const Span& span) {
  const int64_t first = element_index(t, span.batch, span.row, span.column);
  with_plain_data(t, [&](auto* data) { write_elements(values, span.count, data + first, t.column_stride); });
}

void round_piece(fourge_type plain, float* values) {
  if (plain == FOURGE_BF16) {
    for (int i = 0; i < kPiece; i += kLanes) store(values + i, round_to_bf16(load<Floats>(values + i)));
  } else if (plain == FOURGE_FP16) {
    for (int i = 0; i < kPiece; ++i) values[i] = round_to(FOURGE_FP16, values[i]);
  }
}

}  // namespace fourge::cpu::FOURGE_ISA
