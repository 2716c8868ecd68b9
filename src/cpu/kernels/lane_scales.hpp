// Reads the weights' scales in place, for the rows that a decoder's lanes follow.
#pragma once

#include "cpu/int8_block.hpp"
#include "cpu/simd/simd.hpp"

namespace fourge::cpu::FOURGE_ISA {

// Decoders take this many runs at a time: a cache line of each 4-bit row.
inline constexpr int kChunkRuns = 8;

using ChunkScales = std::array<Floats, kChunkRuns>;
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

// The scales of kLanes rows from any row. Lanes past the last row hold anything.
//
// They include the power of two of each row's global scale, which rounds nothing and keeps sums as
// large as their results, so that they overflow no sooner. row_factors() is the rest.
class LaneScales {
 public:
  LaneScales() = default;

  FOURGE_INLINE LaneScales(const fourge_tensor& w, int64_t batch, int64_t first_row)
      : type_(w.type), block_(w.block) {
    const auto row_of = [&](int lane) { return smaller(first_row + lane, w.rows - 1); };
    Floats global = broadcast(is_plain(w.type) ? 1 : global_scale(w, batch, first_row));
    if (!is_plain(w.type) && w.global_scope == FOURGE_PER_ROW) {
      for (int lane = 0; lane < kLanes; ++lane) global[lane] = global_scale(w, batch, row_of(lane));
    }
    const Floats power = as_floats(as_words(global) & kInfinityBits);
    power_ = smaller(larger(power, broadcast(0x1p-116F)), broadcast(0x1p116F));
    row_factors_ = global / power_;
    if (!has_block_scales(w.type)) return;

    const int64_t band_bytes = scale_tiles_per_row(w) * ScaleTile::kBytes;
    const int64_t in_band = first_row % ScaleTile::kRows;
    const uint8_t* band = row_scales(w, batch, first_row - in_band);
    next_band_ = reinterpret_cast<uintptr_t>(band) + band_bytes + band_bytes / ScaleTile::kRows * in_band;
    adjacent_ = first_row % 32 + kLanes <= 32;
    if (adjacent_) {
      word_ = in_band / 32;
      base_ = row_scales(w, batch, first_row) - size_t{4} * word_;
    } else {
      base_ = band;
      for (int lane = 0; lane < kLanes; ++lane) offsets_[lane] = row_scales(w, batch, row_of(lane)) - band;
    }
  }

  [[nodiscard]] FOURGE_INLINE Floats row_factors() const { return row_factors_; }

  // `first_run` is a multiple of kChunkRuns. Runs past `runs` hold anything.
  FOURGE_INLINE void decode(int64_t first_run, int runs, ChunkScales& scales) const {
    if (type_ == FOURGE_NVFP4) return decode_as<E4M3, 1>(first_run, runs, scales);
    if (is_fp8(type_)) {
      for (Floats& scale : scales) scale = power_;
      return;
    }
    if (block_ == kRun) return decode_as<E8M0, 1>(first_run, runs, scales);
    decode_as<E8M0, 2>(first_run, runs, scales);
  }

  // Asks for one run's share of the next 128 rows' block scales.
  FOURGE_INLINE void prefetch(int64_t run) const {
    if (run % (kCacheLine / kLanes) == 0)
      prefetch_to_l2(next_band_ + (block_ == kRun ? run : run / 2) * kLanes);
  }

 private:
  // The second half of a gate's weights may start at any row.
  FOURGE_INLINE Words gather(const uint8_t* tile) const {
    std::array<uint32_t, kLanes> words;
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) words[lane] = load<uint32_t>(tile + offsets_[lane]);
    return load<Words>(&words);
  }

  template <class Scale, int kRunsPerBlock>
  FOURGE_INLINE void decode_as(int64_t first_run, int runs, ChunkScales& scales) const {
    constexpr int kRunsPerTile = ScaleTile::kBlocks * kRunsPerBlock;
#pragma GCC unroll 2
    for (int first = 0; first < kChunkRuns; first += kRunsPerTile) {
      if (first >= runs) break;
      const uint8_t* tile =
          base_ + static_cast<uint64_t>(first_run + first) / kRunsPerTile * ScaleTile::kBytes;
      const Words bytes = adjacent_ ? Simd::every_fourth_word(tile, word_) : gather(tile);
      const FourScales four = scales_times(Scale{}, bytes, power_);
#pragma GCC unroll 8
      for (int run = 0; run < kRunsPerTile; ++run) scales[first + run] = four[run / kRunsPerBlock];
    }
  }

  Floats power_;
  Floats row_factors_;
  std::array<uint32_t, kLanes> offsets_{};  // of each row's scales from base_, unless they are adjacent
  const uint8_t* base_ = nullptr;
  uintptr_t next_band_ = 0;
  fourge_type type_;
  int block_;
  uint32_t word_ = 0;     // which of the four words in a tile's 16-byte line belongs to these rows
  bool adjacent_ = true;  // whether the rows take that word of successive lines
};

}  // namespace fourge::cpu::FOURGE_ISA
