// Reads plain and 8-bit weights of any strides, and turns them so that each lane follows one row.
#pragma once

#include "cpu/kernels/lane_scales.hpp"

namespace fourge::cpu::FOURGE_ISA {

// Decodes kLanes rows from any row. Lanes past the last row hold anything.
class ElementDecoder {
 public:
  // 128 weights of each row, already scaled. A last, partial run ends in zeros.
  struct Chunk {
    struct Run {
      const Floats* weights;

      FOURGE_INLINE Floats operator[](int i) const { return weights[i]; }
      static FOURGE_INLINE Floats scale() { return broadcast(1.0F); }
    };

    alignas(64) std::array<Floats, size_t{kChunkRuns} * kRun> weights;

    FOURGE_INLINE Run operator[](size_t run) const { return {&weights[run * kRun]}; }
  };

  ElementDecoder() = default;

  FOURGE_INLINE ElementDecoder(const fourge_tensor& w, int64_t batch, int64_t first_row)
      : scales_(w, batch, first_row),
        w_(&w),
        first_(element_index(w, batch, first_row, 0)),
        lanes_(static_cast<int>(smaller<int64_t>(w.rows - first_row, kLanes))),
        bytes_(element_bytes(w.type)) {}

  [[nodiscard]] FOURGE_INLINE Floats row_factors() const { return scales_.row_factors(); }

  // `first_run` is a multiple of kChunkRuns. Runs past `runs` hold anything.
  void decode(int64_t first_run, int runs, Chunk& chunk) const;

  // Asks for one run's share of the rows that start `rows_ahead` further on, as if they were dense.
  FOURGE_INLINE void prefetch(int64_t run, int rows_ahead) const {
    if (w_->column_stride != 1) return;
    const uintptr_t first = reinterpret_cast<uintptr_t>(w_->data) +
                            (first_ + rows_ahead * w_->row_stride + run * kRun * kLanes) * bytes_;
    for (int at = 0; at < kRun * kLanes * bytes_; at += kCacheLine) prefetch_to_l2(first + at);
  }

 private:
  LaneScales scales_;
  const fourge_tensor* w_;
  int64_t first_;  // the index of the first row's first element
  int lanes_;
  int bytes_;
};

}  // namespace fourge::cpu::FOURGE_ISA
