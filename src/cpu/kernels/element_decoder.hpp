// Reads plain and 8-bit weights of any strides, and turns them so that each lane follows one row.
#pragma once

#include "cpu/kernels/lane_scales.hpp"

namespace fourge::cpu::FOURGE_ISA {

// Decodes kLanes rows from any row. Lanes past the last row hold anything.
class ElementDecoder {
 public:
  // 16 weights of each row, already scaled. A last, partial run ends in zeros.
  struct Run {
    const Floats* weights;

    FOURGE_INLINE Floats operator[](int i) const { return weights[i]; }
    static FOURGE_INLINE Floats scale() { return broadcast(1.0F); }
  };

  ElementDecoder() = default;

  FOURGE_INLINE ElementDecoder(const fourge_tensor& w, const DecoderRows& rows)
      : scales_(w, rows),
        w_(&w),
        first_(element_index(w, rows.own.batch, rows.own.row, 0)),
        ahead_(element_index(w, rows.weights_ahead.batch, rows.weights_ahead.row, 0)),
        lanes_(static_cast<int>(smaller<int64_t>(w.rows - rows.own.row, kLanes))),
        bytes_(element_bytes(w.type)) {}

  [[nodiscard]] FOURGE_INLINE Floats row_factors() const { return scales_.row_factors(); }

  // As in Fp4Decoder.
  template <bool kShortBody, class Body>
  FOURGE_INLINE void for_each_run(int64_t begin, int64_t end, const Body& body) const {
    for (int64_t first = begin; first < end; first += kChunkRuns) {
      const int runs = static_cast<int>(smaller<int64_t>(end - first, kChunkRuns));
      alignas(64) Chunk chunk;
      decode(first, runs, chunk);
#pragma GCC unroll 1
      for (int run = 0; run < runs; ++run) {
        prefetch(first + run);
        body(Run{chunk.data() + ptrdiff_t{run} * kRun}, first + run);
      }
    }
  }

 private:
  using Chunk = std::array<Floats, size_t{kChunkRuns} * kRun>;

  void decode(int64_t first_run, int runs, Chunk& weights) const;

  // Asks for one run's share of the rows ahead, as if they were dense.
  FOURGE_INLINE void prefetch(int64_t run) const {
    if (w_->column_stride != 1) return;
    const uintptr_t first = reinterpret_cast<uintptr_t>(w_->data) + (ahead_ + run * kRun * kLanes) * bytes_;
    for (int at = 0; at < kRun * kLanes * bytes_; at += kCacheLine) prefetch_to_l2(first + at);
  }

  LaneScales scales_;
  const fourge_tensor* w_;
  int64_t first_;  // the index of the first row's first element
  int64_t ahead_;
  int lanes_;
  int bytes_;
};

}  // namespace fourge::cpu::FOURGE_ISA
