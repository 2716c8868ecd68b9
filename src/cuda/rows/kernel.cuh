// The row-wise kernel: a block takes a row of any width from a source to a writer, a run to a thread.
//
// A Source has:
//   kMaxThreads
//   x                      the tensor whose rows these are
//   prefetch(row)
//   open(first, reducer)   called by the whole block; returns something with load(Place)
#pragma once

#include "cuda/rows/reducer.cuh"
#include "cuda/rows/run.cuh"
#include "cuda/runtime.hpp"

namespace fourge::gpu {

inline constexpr int kLookaheadBytes = 8 << 20;

template <class Source, class Writer>
struct RowJob {
  Source source;
  Writer writer;
  uint32_t lookahead;  // rows
};

// By a whole block, whose threads' first runs are at `first`.
template <class Row, class Writer>
FOURGE_DEVICE void write_row(const Row& row, const Writer& writer, Place first, int columns,
                             BlockReducer& reducer) {
  const int end = round_up(columns, kWarp * kRun);
  const int stride = blockDim.x * kRun;
  // Most rows fit the block's registers. The rest of a longer one is read again, from the cache.
  const Run held = row.load(first);
  uint32_t peak = 0;
  if (writer.needs_peak()) {
    peak = writer.peak(held);
#pragma unroll 1
    for (Place at = first; (at.column += stride) < end;) peak = max(peak, writer.peak(row.load(at)));
    peak = reducer.largest(peak);
  }
  const float scale = writer.begin(first, peak);
  Run run = held;
#pragma unroll 1
  for (Place at = first; at.column < end; run = row.load(at)) {
    writer.write(at, run, scale);
    if ((at.column += stride) >= end) break;
  }
}

template <class Source, class Writer>
__global__ void __launch_bounds__(Source::kMaxThreads)
    row_kernel(const __grid_constant__ RowJob<Source, Writer> job) {
  const uint32_t rows = job.source.x.rows;
  const Place first{static_cast<int>(blockIdx.x / rows), static_cast<int>(blockIdx.x % rows),
                    static_cast<int>(threadIdx.x) * kRun};
  if (threadIdx.x == 0) {
    // Too few loads fit in the registers to keep memory busy, so rows come by way of L2.
    const uint32_t later = blockIdx.x + job.lookahead;
    if (blockIdx.x < job.lookahead) job.source.prefetch(first);
    if (later < gridDim.x)
      job.source.prefetch({static_cast<int>(later / rows), static_cast<int>(later % rows), 0});
  }
  BlockReducer reducer;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  write_row(job.source.open(first, reducer), job.writer, first, static_cast<int>(job.source.x.columns),
            reducer);
}

// Few rows are done soonest by wide blocks; many keep an SM busier as several narrow ones.
inline int threads_for_rows(const Device& device, int64_t rows, int64_t columns, int most) {
  const int64_t warps = larger<int64_t>(ceil_div(columns, kWarp * kRun), 1);
  const int64_t passes = ceil_div(warps * kWarp, rows > 2 * device.sms ? 256 : most);
  return static_cast<int>(ceil_div(warps, passes) * kWarp);
}

inline uint32_t lookahead_rows(int64_t columns) {
  return kLookaheadBytes / (round_up(larger<int64_t>(columns, 1), kWarp * kRun) * 2);
}

template <class Source, class Writer>
void for_each_row(const Queue& queue, const Source& source, const Writer& writer) {
  const int64_t rows = source.x.batches * source.x.rows;
  if (rows == 0) return;
  const Launch shape{dim3(rows),
                     threads_for_rows(queue.device(), rows, source.x.columns, Source::kMaxThreads)};
  queue.launch(row_kernel<Source, Writer>, shape, {source, writer, lookahead_rows(source.x.columns)});
}

}  // namespace fourge::gpu
