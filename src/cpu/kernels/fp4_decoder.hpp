// Reads 4-bit weights in place, and turns them so that each lane of a vector follows one row.
#pragma once

#include "cpu/kernels/lane_scales.hpp"

namespace fourge::cpu::FOURGE_ISA {

// Decodes kLanes rows from any row. Lanes past the last row hold anything.
class Fp4Decoder {
 public:
  // 128 weights of each row. A run's 16 codes are two words.
  struct Chunk {
    struct Run {
      std::array<Words, 2> codes;
      Floats block_scale;

      FOURGE_INLINE Floats operator[](int i) const { return Simd::e2m1(codes[i / 8] >> (i % 8 * 4)); }
      [[nodiscard]] FOURGE_INLINE Floats scale() const { return block_scale; }
    };

    std::array<Words, size_t{2} * kChunkRuns> codes;
    ChunkScales scales;

    FOURGE_INLINE Run operator[](size_t run) const {
      return {{codes[2 * run], codes[2 * run + 1]}, scales[run]};
    }
  };

  Fp4Decoder() = default;

  FOURGE_INLINE Fp4Decoder(const fourge_tensor& w, int64_t batch, int64_t first_row)
      : scales_(w, batch, first_row),
        codes_(row_codes(w, batch, first_row)),
        row_bytes_(w.columns / 2),
        last_lane_(smaller<int64_t>(w.rows - first_row, kLanes) - 1) {}

  [[nodiscard]] FOURGE_INLINE Floats row_factors() const { return scales_.row_factors(); }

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
    scales_.decode(first_run, runs, chunk.scales);
  }

  // Asks for one run's share of the rows that start `rows_ahead` further on, and of the next 128
  // rows' scales. It takes them in the order of their addresses, and a little at a time, since a
  // burst would stall. They may lie past the weights, which is harmless.
  FOURGE_INLINE void prefetch(int64_t run, int rows_ahead) const {
    constexpr int kRunBytes = kLanes * kRun / 2;
    const uintptr_t codes = reinterpret_cast<uintptr_t>(codes_) + rows_ahead * row_bytes_ + run * kRunBytes;
    for (int at = 0; at < kRunBytes; at += kCacheLine) prefetch_to_l2(codes + at);
    scales_.prefetch(run);
  }

 private:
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

  LaneScales scales_;
  const uint8_t* codes_;
  int64_t row_bytes_;
  int64_t last_lane_;
};

}  // namespace fourge::cpu::FOURGE_ISA
