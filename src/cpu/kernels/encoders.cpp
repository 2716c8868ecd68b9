#include "cpu/kernels/encoders.hpp"

#include <type_traits>

namespace fourge::cpu::FOURGE_ISA {
namespace {

// A piece with one run in each lane: element i of every run is one vector.
struct Runs {
  alignas(64) std::array<std::array<float, kLanes>, kRun> elements;
  alignas(64) std::array<uint32_t, kLanes> peaks;

  explicit FOURGE_INLINE Runs(const float* piece) {
    Words peak{};
    for (int first = 0; first < kRun; first += kLanes) {
      Square square;
#pragma GCC unroll 16
      for (int run = 0; run < kLanes; ++run) square[run] = load<Words>(&piece[run * kRun + first]);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        store(&elements[first + i], square[i]);
        peak = larger(peak, square[i] & ~kSignBit);
      }
    }
    store(&peaks, peak);
  }
};

template <class Format>
void encode_blocks(const float* piece, int block, const RunGlobals& globals,
                   EncodedPiece& __restrict encoded) {
  constexpr int kBits = std::is_same_v<typename Format::Element, E2M1> ? 4 : 8;
  constexpr int kPerWord = 32 / kBits;
  constexpr int kWords = kRun / kPerWord;
  Runs runs(piece);
  if (block > kRun) {
    const auto peaks = load<Words>(&runs.peaks);
    store(&runs.peaks, larger(peaks, swap_pairs(peaks)));
  }
  std::array<uint32_t, size_t{kWords} * kLanes> words;
#pragma GCC unroll 1
  for (int run = 0; run < kLanes; ++run) {
    const BlockEncoder<Format> encoder(runs.peaks[run], globals[run]);
    std::array<uint32_t, kWords> packed{};
#pragma GCC unroll 16
    for (int i = 0; i < kRun; ++i) {
      packed[i / kPerWord] |= encoder.code(runs.elements[i][run]) << (i % kPerWord * kBits);
    }
#pragma GCC unroll 4
    for (int word = 0; word < kWords; ++word) words[run * kWords + word] = packed[word];
    encoded.run_scales[run] = encoder.scale();
  }
#pragma GCC unroll 4
  for (size_t i = 0; i < kWords; ++i)
    store(&encoded.codes[i * sizeof(Words)], load<Words>(&words[i * kLanes]));
}

template <class Element>
void encode_fp8(const float* piece, const RunGlobals& globals, EncodedPiece& encoded) {
  std::array<uint32_t, kPiece> codes;
  for (int run = 0; run < kLanes; ++run) {
    const Fp8Encoder<Element> encoder(globals[run]);
#pragma GCC unroll 1
    for (int i = 0; i < kRun; ++i) codes[run * kRun + i] = encoder.code(piece[run * kRun + i]);
  }
  for (int i = 0; i < kPiece; ++i) encoded.codes[i] = codes[i];
}

}  // namespace

float global_scale_for(fourge_type type, uint32_t peak) {
  if (type == FOURGE_W4A8) return Int8Block::global_scale_for(peak);
  if (type == FOURGE_NVFP4) return Nvfp4::global_scale(float_of(peak));
  return is_e5m2(type) ? Fp8Encoder<E5M2>::global_scale(float_of(peak))
                       : Fp8Encoder<E4M3>::global_scale(float_of(peak));
}

void encode_piece(const float* piece, const fourge_tensor& format, const RunGlobals& globals,
                  EncodedPiece& encoded) {
  switch (format.type) {
    case FOURGE_NVFP4:
      return encode_blocks<Nvfp4>(piece, format.block, globals, encoded);
    case FOURGE_MXFP4:
      return encode_blocks<Mxfp4>(piece, format.block, globals, encoded);
    case FOURGE_MXFP8:
      return encode_blocks<Microscaling<E4M3>>(piece, format.block, globals, encoded);
    case FOURGE_MXFP8_E5M2:
      return encode_blocks<Microscaling<E5M2>>(piece, format.block, globals, encoded);
    case FOURGE_FP8:
      return encode_fp8<E4M3>(piece, globals, encoded);
    default:
      return encode_fp8<E5M2>(piece, globals, encoded);
  }
}

void encode_int8(Piece& piece, int count, float global, Int8Block* blocks, int64_t stride) {
  constexpr float kRounder = 0x1.8p23F;  // leaves the nearest integer in a sum's low bits
  if (global != 1) {
    for (float& value : piece) value = is_finite(global) ? value / global : 0;
  }
  const Runs runs(piece.data());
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

void quantize_piece(Piece& piece, const fourge_tensor& t, const Span& span) {
  const float global = global_scale(t, span.batch, span.row);
  if (t.type == FOURGE_W4A8) {
    Int8Block* blocks = int8_row(t, span.batch, span.row);
    encode_int8(piece, span.count, global, blocks + span.column / kRun, 1);
    if (span.column + span.count < t.columns) return;
    const int64_t runs = t.columns / kRun;
    memset(blocks + runs, 0, int8_row_bytes(t.columns) - runs * sizeof(Int8Block));
    return;
  }
  EncodedPiece encoded;
  encode_piece(piece.data(), t, RunGlobals(global), encoded);
  with_usual_count<kPiece>(
      span, [&](Span known) __attribute__((always_inline)) { write_encoded(encoded, 0, t, known); });
}

}  // namespace fourge::cpu::FOURGE_ISA
