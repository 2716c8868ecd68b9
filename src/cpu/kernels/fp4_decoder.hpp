// Reads 4-bit weights in place, and turns them so that each lane of a vector follows one row.
#pragma once

#include "cpu/kernels/lane_scales.hpp"

namespace fourge::cpu::FOURGE_ISA {

// Decodes kLanes rows from any row. Lanes past the last row hold anything.
class Fp4Decoder {
 public:
  // 16 weights of each row.
  struct Run {
    std::array<Words, 2> codes;
    Floats block_scale;

    FOURGE_INLINE Floats operator[](int i) const { return Simd::e2m1(codes[i / 8] >> (i % 8 * 4)); }
    [[nodiscard]] FOURGE_INLINE Floats scale() const { return block_scale; }
  };

  Fp4Decoder() = default;

  FOURGE_INLINE Fp4Decoder(const fourge_tensor& w, const DecoderRows& rows)
      : scales_(w, rows),
        codes_(row_codes(w, rows.own.batch, rows.own.row)),
        ahead_(reinterpret_cast<uintptr_t>(row_codes(w, rows.weights_ahead.batch, rows.weights_ahead.row))),
        row_bytes_(w.columns / 2),
        last_lane_(smaller<int64_t>(w.rows - rows.own.row, kLanes) - 1) {}

  [[nodiscard]] FOURGE_INLINE Floats row_factors() const { return scales_.row_factors(); }

  // Calls body(run, its index in the row). `begin` is a multiple of kChunkRuns.
  template <bool kShortBody, class Body>
  FOURGE_INLINE void for_each_run(int64_t begin, int64_t end, const Body& body) const {
    if constexpr (kShortBody) begin = stream_whole_chunks(begin, end, body);
    for (int64_t first = begin; first < end; first += kChunkRuns) {
      const int runs = static_cast<int>(smaller<int64_t>(end - first, kChunkRuns));
      const Codes codes = runs == kChunkRuns && has_all_lanes() ? read(first) : read_edge(first, runs);
      const ChunkScales scales = scales_.decode(scales_.read(first));
      scales_.prefetch(first);
#pragma GCC unroll 1
      for (int run = 0; run < runs; ++run) {
        prefetch(first + run);
        body(run_of(codes, scales, run), first + run);
      }
    }
  }

 private:
  static constexpr int kChunkWords = 2 * kChunkRuns;
  static constexpr int kRunBytes = kRun / 2;
  using Codes = std::array<Words, kChunkWords>;

  [[nodiscard]] FOURGE_INLINE bool has_all_lanes() const { return last_lane_ == kLanes - 1; }

  static FOURGE_INLINE Run run_of(const Codes& codes, const ChunkScales& scales, size_t run) {
    return {{codes[2 * run], codes[2 * run + 1]}, scales[run]};
  }

  // Keeps two chunks in registers, so that the next one's loads and shuffles overlap this one's
  // arithmetic. Returns where it stopped.
  template <class Body>
  [[nodiscard]] FOURGE_INLINE int64_t stream_whole_chunks(int64_t first, int64_t end,
                                                          const Body& body) const {
    if (!has_all_lanes() || first + kChunkRuns > end) return first;
    Codes next = read(first);
    Words next_scales = scales_.read(first);
    for (; first + kChunkRuns <= end; first += kChunkRuns) {
      const Codes codes = next;
      const Words scale_bytes = next_scales;
      if (first + int64_t{2} * kChunkRuns <= end) [[likely]] {
        next = read(first + kChunkRuns);
        next_scales = scales_.read(first + kChunkRuns);
      }
      const ChunkScales scales = scales_.decode(scale_bytes);
      scales_.prefetch(first);
#pragma GCC unroll 4
      for (int run = 0; run < kChunkRuns; ++run) {
        prefetch(first + run);
        body(run_of(codes, scales, run), first + run);
      }
    }
    return first;
  }

  [[nodiscard]] FOURGE_INLINE Codes read(int64_t first_run) const {
    return load_columns<kChunkWords>(codes_ + first_run * kRunBytes, row_bytes_);
  }

  // Reads nothing past the weights' last row or column.
  [[nodiscard, gnu::noinline]] Codes read_edge(int64_t first_run, int runs) const {
    std::array<std::array<Words, ceil_div(kChunkWords, kLanes)>, kLanes> rows;
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint8_t* at = codes_ + smaller<int64_t>(lane, last_lane_) * row_bytes_ + first_run * kRunBytes;
      for (int word = 0; word < kChunkWords; word += kLanes) {
        const int count = smaller(larger(2 * runs - word, 0), kLanes);
        rows[lane][word / kLanes] = Simd::load_words(at + word * sizeof(uint32_t), count);
      }
    }
    return load_columns<kChunkWords>(reinterpret_cast<const uint8_t*>(&rows), sizeof(rows[0]));
  }

  // Asks for one run's share of the weights ahead. It takes them in the order of their addresses, and a
  // little at a time, since a burst would stall.
  FOURGE_INLINE void prefetch(int64_t run) const {
    constexpr int kShare = kLanes * kRunBytes;
    for (int at = 0; at < kShare; at += kCacheLine) prefetch_to_l2(ahead_ + run * kShare + at);
  }

  LaneScales scales_;
  const uint8_t* codes_;
  uintptr_t ahead_;
  int64_t row_bytes_;
  int64_t last_lane_;
};

}  // namespace fourge::cpu::FOURGE_ISA
