// The row-wise kernel: a block takes a row from a source to a writer, a run to a thread.
//
// A Source has load(Place) and prefetch(Place). A Writer has:
//   needs_peak()       whether the row's scale depends on its values
//   peak(run)          a run's share of that
//   begin(at, peak)    returns the row's scale, and stores whatever belongs to the whole row
//   write(at, run, scale)
#pragma once

#include "cuda/rows/codecs.cuh"
#include "cuda/runtime.hpp"

namespace fourge::gpu {

inline constexpr int kMaxRowThreads = 1024;
inline constexpr int kLookaheadBytes = 8 << 20;

struct PlainSource {
  fourge_tensor x;

  [[nodiscard]] FOURGE_DEVICE Run load(Place at) const { return load_run(x, at); }

  FOURGE_DEVICE void prefetch(Place row) const {
    const int bytes = static_cast<int>(x.columns) * element_bytes(x.type) / 16 * 16;
    if (has_aligned_rows(x) && bytes > 0 && bytes <= kLookaheadBytes)
      prefetch_to_l2(address_of(x, row), bytes);
  }
};

struct QuantizedSource {
  fourge_tensor x;
  bool applies_global_scale;

  FOURGE_DEVICE void prefetch(Place /*row*/) const {}

  [[nodiscard]] FOURGE_DEVICE Run load(Place at) const {
    if (at.column >= x.columns) return {};
    Run run = x.type == FOURGE_W4A8 ? load_w4a8(x, at) : load_fp4(x, at).decode(x.type);
    const float global = applies_global_scale ? global_scale(x, at.batch, at.row) : 1;
#pragma unroll
    for (float& value : run.values) value *= global;
    return run;
  }
};

FOURGE_DEVICE uint32_t block_max(uint32_t value) {
  __shared__ uint32_t of_warps[kMaxRowThreads / kWarp];
  value = __reduce_max_sync(kAllLanes, value);
  if (lane_index() == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, lane_index() < blockDim.x / kWarp ? of_warps[lane_index()] : 0);
}

template <class Source, class Writer>
struct RowJob {
  Source source;
  Writer writer;
  uint32_t lookahead;  // rows
};

template <class Source, class Writer>
__global__ void __launch_bounds__(kMaxRowThreads)
    row_kernel(const __grid_constant__ RowJob<Source, Writer> job) {
  const uint32_t rows = job.source.x.rows;
  const Place first{static_cast<int>(blockIdx.x / rows), static_cast<int>(blockIdx.x % rows),
                    static_cast<int>(threadIdx.x) * kRun};
  const int end = round_up(static_cast<int>(job.source.x.columns), kWarp * kRun);
  const int stride = blockDim.x * kRun;
  if (threadIdx.x == 0) {
    // Too few loads fit in the registers to keep memory busy, so rows come by way of L2.
    const uint32_t later = blockIdx.x + job.lookahead;
    if (blockIdx.x < job.lookahead) job.source.prefetch(first);
    if (later < gridDim.x)
      job.source.prefetch({static_cast<int>(later / rows), static_cast<int>(later % rows), 0});
  }
  let_next_kernel_start();
  wait_for_earlier_kernels();

  // Most rows fit the block's registers. The rest of a longer one is read again, from the cache.
  const Run held = job.source.load(first);
  uint32_t peak = 0;
  if (job.writer.needs_peak()) {
    peak = job.writer.peak(held);
#pragma unroll 1
    for (Place at = first; (at.column += stride) < end;)
      peak = max(peak, job.writer.peak(job.source.load(at)));
    peak = block_max(peak);
  }
  const float scale = job.writer.begin(first, peak);
  Run run = held;
#pragma unroll 1
  for (Place at = first; at.column < end; run = job.source.load(at)) {
    job.writer.write(at, run, scale);
    if ((at.column += stride) >= end) break;
  }
}

template <class Source, class Writer>
void for_each_row(const Queue& queue, const Source& source, const Writer& writer) {
  const fourge_tensor& x = source.x;
  if (x.batches * x.rows == 0) return;
  const int64_t warps = larger<int64_t>(ceil_div(x.columns, kWarp * kRun), 1);
  // Few rows are done soonest by wide blocks; many keep an SM busier as several narrow ones.
  const bool many = x.batches * x.rows > 2 * queue.device().sms;
  const int64_t passes = ceil_div(warps * kWarp, many ? kMaxRowThreads / 4 : kMaxRowThreads);
  const Launch shape{dim3(x.batches * x.rows), static_cast<int>(ceil_div(warps, passes) * kWarp)};
  queue.launch(row_kernel<Source, Writer>, shape,
               {source, writer, static_cast<uint32_t>(kLookaheadBytes / (warps * kWarp * kRun * 2))});
}

}  // namespace fourge::gpu
