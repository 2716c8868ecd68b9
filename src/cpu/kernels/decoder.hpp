// Reads 4-bit weights in place, and turns them so that each lane of a vector follows one row.
#pragma once

#include "cpu/int8_block.hpp"
#include "cpu/simd/simd.hpp"

namespace fourge::cpu::FOURGE_ISA {

// A cache line of each row.
inline constexpr int kChunkRuns = 8;

// 128 weights of each of kLanes rows. A run's 16 codes are two words.
struct Chunk {
  std::array<Words, size_t{2} * kChunkRuns> codes;
  std::array<Floats, kChunkRuns> scales;
};

using FourScales = std::array<Floats, ScaleTile::kBlocks>;

// Each lane's index-th byte, moved to start at bit `to`.
FOURGE_INLINE Words byte_at(Words bytes, int index, int to) {
  return (8 * index < to ? bytes << (to - 8 * index) : bytes >> (8 * index - to)) & 0xFFU << to;
}

// Each lane's four scale bytes, times a power of two within 2^116 of 1. No fp32 subnormal arises,
// which would be slow.
FOURGE_INLINE FourScales scales_times(E4M3 /*type*/, Words bytes, Floats power) {
  FourScales scales;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) scales[i] = as_floats(byte_at(bytes, i, 20) + as_words(power * 0x1p-7F));
  // That is right for bytes from 0x08 to 0x7E, and nearly all are.
  if (!Simd::any_top_bit(bytes | (bytes - 0x08080808) | (bytes + 0x01010101))) [[likely]]
    return scales;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    // A subnormal, read as if it were normal, is halfway between its value and 2^-6.
    const Floats subnormal = Simd::multiply_add(scales[i], broadcast(2.0F), power * -0x1p-6F);
    scales[i] =
        byte_at(bytes, i, 20) >= E4M3::kNan << 20 ? float_of(kNanBits) : smaller(scales[i], subnormal);
  }
  return scales;
}

FOURGE_INLINE FourScales scales_times(E8M0 /*type*/, Words bytes, Floats power) {
  FourScales scales;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const Words code = byte_at(bytes, i, 23);
    const Floats scale = as_floats(code == 0 ? bits_of(E8M0::decode(0)) : code) * power;
    scales[i] = code == E8M0::kNan << 23 ? float_of(kNanBits) : scale;
  }
  return scales;
}

// Decodes kLanes rows from a multiple of kLanes. Lanes past the last row hold anything.
//
// The scales include the power of two of each row's global scale, which rounds nothing and keeps
// sums as large as their results, so that they overflow no sooner. row_factors() is the rest.
class Fp4Decoder {
 public:
  Fp4Decoder() = default;

  FOURGE_INLINE Fp4Decoder(const fourge_tensor& w, int64_t batch, int64_t first_row)
      : codes_(row_codes(w, batch, first_row)),
        row_bytes_(w.columns / 2),
        last_lane_(smaller<int64_t>(w.rows - first_row, kLanes) - 1),
        scale_word_(first_row % ScaleTile::kRows / 32),
        scales_(row_scales(w, batch, first_row) - size_t{4} * scale_word_),
        type_(w.type),
        block_(w.block) {
    Floats global;
    for (int lane = 0; lane < kLanes; ++lane) {
      global[lane] = global_scale(w, batch, first_row + smaller<int64_t>(lane, last_lane_));
    }
    const Floats power = as_floats(as_words(global) & kInfinityBits);
    power_ = smaller(larger(power, broadcast(0x1p-116F)), broadcast(0x1p116F));
    row_factors_ = global / power_;

    const int64_t band_bytes = scale_tiles_per_row(w) * ScaleTile::kBytes;
    const int64_t in_band = first_row % ScaleTile::kRows;
    next_scales_ = reinterpret_cast<uintptr_t>(row_scales(w, batch, first_row - in_band)) + band_bytes +
                   band_bytes / ScaleTile::kRows * in_band;
  }

  [[nodiscard]] FOURGE_INLINE Floats row_factors() const { return row_factors_; }

  // `first_run` is a multiple of kChunkRuns. Runs past `runs` hold anything.
  FOURGE_INLINE void decode(int64_t first_run, int runs, Chunk& chunk) const {
    if (runs == kChunkRuns && last_lane_ == kLanes - 1) {
      decode_codes(first_run, chunk, [&](const uint8_t* at, int lane, int /*word*/) {
        return load<Words>(at + lane * row_bytes_);
      });
    } else {
      decode_codes(first_run, chunk, [&](const uint8_t* at, int lane, int word) {
        return Simd::load_words(at + smaller<int64_t>(lane, last_lane_) * row_bytes_,
                                smaller(larger(2 * runs - word, 0), kLanes));
      });
    }
    if (type_ == FOURGE_NVFP4) return decode_scales<E4M3, 1>(first_run, runs, chunk);
    if (block_ == kRun) return decode_scales<E8M0, 1>(first_run, runs, chunk);
    decode_scales<E8M0, 2>(first_run, runs, chunk);
  }

  // Asks for one run's share of the rows that start `rows_ahead` further on, and of the next 128
  // rows' scales. It takes them in the order of their addresses, and a little at a time, since a
  // burst would stall. They may lie past the weights, which is harmless.
  FOURGE_INLINE void prefetch(int64_t run, int rows_ahead) const {
    constexpr int kLine = 64;
    constexpr int kRunBytes = kLanes * kRun / 2;
    const uintptr_t codes = reinterpret_cast<uintptr_t>(codes_) + rows_ahead * row_bytes_ + run * kRunBytes;
    for (int at = 0; at < kRunBytes; at += kLine) prefetch_to_l2(codes + at);
    if (run % (kLine / kLanes) == 0) prefetch_to_l2(next_scales_ + (block_ == kRun ? run : run / 2) * kLanes);
  }

 private:
  static FOURGE_INLINE void prefetch_to_l2(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
  }

  template <class Load>
  FOURGE_INLINE void decode_codes(int64_t first_run, Chunk& chunk, const Load& load_row) const {
    for (int word = 0; word < 2 * kChunkRuns; word += kLanes) {
      const uint8_t* at = codes_ + first_run * (kRun / 2) + int64_t{4} * word;
      Square square;
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = load_row(at, lane, word);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) chunk.codes[word + i] = square[i];
    }
  }

  template <class Scale, int kRunsPerBlock>
  FOURGE_INLINE void decode_scales(int64_t first_run, int runs, Chunk& chunk) const {
    constexpr int kRunsPerTile = ScaleTile::kBlocks * kRunsPerBlock;
#pragma GCC unroll 2
    for (int first = 0; first < kChunkRuns; first += kRunsPerTile) {
      if (first >= runs) break;
      const uint8_t* tile =
          scales_ + static_cast<uint64_t>(first_run + first) / kRunsPerTile * ScaleTile::kBytes;
      const FourScales scales = scales_times(Scale{}, Simd::every_fourth_word(tile, scale_word_), power_);
#pragma GCC unroll 8
      for (int run = 0; run < kRunsPerTile; ++run) chunk.scales[first + run] = scales[run / kRunsPerBlock];
    }
  }

  Floats power_;
  Floats row_factors_;
  const uint8_t* codes_;
  int64_t row_bytes_;
  int64_t last_lane_;
  uint32_t scale_word_;  // which of the four words in a tile's 16-byte line belongs to these rows
  const uint8_t* scales_;
  uintptr_t next_scales_;
  fourge_type type_;
  int block_;
};

}  // namespace fourge::cpu::FOURGE_ISA
