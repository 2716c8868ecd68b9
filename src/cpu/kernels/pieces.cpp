#include "cpu/kernels/pieces.hpp"

namespace fourge::cpu::FOURGE_ISA {
namespace {

// Calls body(first) with a pointer to the span's first element, of the tensor's own type.
template <class Body>
FOURGE_INLINE void with_elements(const fourge_tensor& t, const Span& span, const Body& body) {
  const int64_t at = element_index(t, span.batch, span.row, span.column);
  if (t.type == FOURGE_BF16) return body(static_cast<Bf16*>(t.data) + at);
  if (t.type == FOURGE_FP16) return body(static_cast<Fp16*>(t.data) + at);
  body(static_cast<Fp32*>(t.data) + at);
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

Piece read_plain(const fourge_tensor& t, const Span& span) {
  Piece piece;
  with_elements(t, span, [&](const auto* from) {
    for_each_element(span.count, t.column_stride, [&](int i, int64_t at) { piece[i] = from[at].value(); });
  });
  for (int i = span.count; i < kPiece; ++i) piece[i] = 0;
  return piece;
}

Piece read_fp4(const fourge_tensor& t, const Span& span) {
  Fp4Piece encoded{};
  memcpy(encoded.codes.data(), row_codes(t, span.batch, span.row) + span.column / 2, span.count / 2);
  const SpanScales scales(t, span);
  for (int run = 0; run < span.count / kRun; ++run) encoded.run_scales[run] = scales[run];
  return decode_fp4(encoded, t, global_scale(t, span.batch, span.row));
}

Piece read_int8(const fourge_tensor& t, const Span& span) {
  Piece piece{};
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
  return piece;
}

// The largest magnitude_bits() below `limit`.
uint32_t peak_below(const fourge_tensor& t, int64_t batch, int64_t row, uint32_t limit) {
  Words peaks{};
  for_each_span(t, batch, row, [&](const Span& span) {
    const Piece piece = read_piece(t, span);
    for (int at = 0; at < kPiece; at += kLanes) {
      const Words magnitudes = load<Words>(&piece[at]) & ~kSignBit;
      peaks = larger(peaks, magnitudes < limit ? magnitudes : 0);
    }
  });
  uint32_t peak = 0;
  for (int lane = 0; lane < kLanes; ++lane) peak = larger(peak, peaks[lane]);
  return peak;
}

// A piece with one run in each lane: element i of every run is one vector.
struct Runs {
  alignas(64) std::array<std::array<float, kLanes>, kRun> elements;
  alignas(64) std::array<uint32_t, kLanes> peaks;

  explicit FOURGE_INLINE Runs(const Piece& piece) {
    Words peak{};
    for (int first = 0; first < kRun; first += kLanes) {
      Square square;

#pragma GCC unroll 16
      for (int run = 0; run < kLanes; ++run) square[run] = load<Words>(&piece[run * kRun + first]);
      transpose(square);
      for (int i = 0; i < kLanes; ++i) {
        store(&elements[first + i], square[i]);
        peak = larger(peak, square[i] & ~kSignBit);
      }
    }
    store(&peaks, peak);
  }
};

template <class Format>
Fp4Piece encode_as(const Piece& piece, int block, float global) {
  Runs runs(piece);
  if (block > kRun) {
    for (int run = 0; run < kLanes; run += 2) {
      runs.peaks[run] = runs.peaks[run + 1] = larger(runs.peaks[run], runs.peaks[run + 1]);
    }
  }
  std::array<std::array<uint32_t, 2>, kLanes> words;
  Fp4Piece encoded;
#pragma GCC unroll 1
  for (int run = 0; run < kLanes; ++run) {
    const BlockEncoder<Format> encoder(runs.peaks[run], global);
    std::array<uint32_t, 2> packed{};
#pragma GCC unroll 16
    for (int i = 0; i < kRun; ++i) packed[i / 8] |= encoder.code(runs.elements[i][run]) << (i % 8 * 4);
    words[run][0] = packed[0];
    words[run][1] = packed[1];
    encoded.run_scales[run] = encoder.scale();
  }
  store(&encoded.codes, words);
  return encoded;
}

void encode_int8(const Piece& piece, int count, Int8Block* blocks, int64_t stride) {
  constexpr float kRounder = 0x1.8p23F;  // leaves the nearest integer in a sum's low bits
  const Runs runs(piece);
  alignas(64) std::array<float, kLanes> steps;
  for (int run = 0; run < kLanes; ++run) steps[run] = Int8Block::step_for(runs.peaks[run]);
  const auto step = load<Floats>(&steps);
  const Floats reciprocal = 1 / step;
  std::array<Words, kRun / 4> packed{};
  Words total{};
#pragma GCC unroll 16
  for (int i = 0; i < kRun; ++i) {
    const Words value = as_words(load<Floats>(&runs.elements[i]) * reciprocal + kRounder) - bits_of(kRounder);
    const int position = Int8Block::position_of(i);
    packed[position / 4] |= (value & 0xFF) << (position % 4 * 8);
    total += value;
  }
  const Words origin = as_words(step) + Int8Block::kStepToOrigin;
  const Floats excess = as_floats(origin + kWeightOffset * total);
  for (int run = 0; run < count / kRun; ++run) {
    Int8Block& block = blocks[run * stride];
    for (int i = 0; i < kRun; i += 4) store<uint32_t>(&block.values[i], packed[i / 4][run]);
    block.origin = origin[run];
    block.excess = excess[run];
  }
}

}  // namespace

Piece read_piece(const fourge_tensor& t, const Span& span) {
  if (is_plain(t.type)) return read_plain(t, span);
  return is_fp4(t.type) ? read_fp4(t, span) : read_int8(t, span);
}

void write_span(const float* values, const fourge_tensor& t, const Span& span) {
  with_elements(t, span, [&]<class Element>(Element* to) {
    for_each_element(span.count, t.column_stride,
                     [&](int i, int64_t at) { to[at] = Element::from(values[i]); });
  });
}

uint32_t row_peak(const fourge_tensor& t, int64_t batch, int64_t row) {
  return peak_below(t, batch, row, kSignBit);
}

uint32_t finite_row_peak(const fourge_tensor& t, int64_t batch, int64_t row) {
  return peak_below(t, batch, row, kInfinityBits);
}

Fp4Piece encode_fp4(const Piece& piece, const fourge_tensor& format, float global) {
  return format.type == FOURGE_NVFP4 ? encode_as<Nvfp4>(piece, format.block, global)
                                     : encode_as<Mxfp4>(piece, format.block, global);
}

Piece decode_fp4(const Fp4Piece& encoded, const fourge_tensor& format, float global) {
  std::array<uint32_t, kPiece> codes;
  for (size_t i = 0; i < encoded.codes.size(); ++i) {
    codes[2 * i] = encoded.codes[i];
    codes[2 * i + 1] = encoded.codes[i] >> 4U;
  }
  std::array<float, kLanes> scales;
#pragma GCC unroll 1
  for (int run = 0; run < kLanes; ++run) scales[run] = decode_scale(format.type, encoded.run_scales[run]);
  Piece piece;
  for (int at = 0; at < kPiece; at += kLanes) {
    // In dequantize()'s order, so that the value is rounded once.
    store(&piece[at], Simd::e2m1(load<Words>(&codes[at])) * scales[at / kRun] * global);
  }
  return piece;
}

float encode_int8_row(const fourge_tensor& t, int64_t batch, int64_t row, Int8Block* blocks, int64_t stride) {
  const float global = Int8Block::global_scale_for(row_peak(t, batch, row));
  for_each_span(t, batch, row, [&](const Span& span) {
    Piece piece = read_piece(t, span);
    if (global != 1) {
      for (float& value : piece) value = is_finite(global) ? value / global : 0;
    }
    encode_int8(piece, span.count, blocks + span.column / kRun * stride, stride);
  });
  return global;
}

}  // namespace fourge::cpu::FOURGE_ISA
