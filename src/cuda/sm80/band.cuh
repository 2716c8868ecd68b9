// A few-token block's columns are scattered over a band of 128, so it cannot quantize them alone. The
// band's blocks leave their results in the workspace, and the last of them quantizes them all.
#pragma once

#include "cuda/finish.cuh"
#include "cuda/flags.cuh"

namespace fourge::gpu::sm80 {

inline constexpr int kBandColumns = 128;

struct BandOutput {
  fourge_output out;  // absent if the product's own output is final
  Flags flags;        // one for each block
};

// By the whole block, after its results. `first` is the tile's first token and the band's first column.
static __device__ __noinline__ void quantize_band(const BandOutput& band, const fourge_tensor& results,
                                                  Place first, int tokens, int blocks) {
  constexpr int kRuns = kBandColumns / kRun;
  __syncthreads();
  if (threadIdx.x == 0) band.flags.raise(blockIdx.x);
  if ((blockIdx.x + 1) % blocks != 0) return;
  if (threadIdx.x < kWarp) band.flags.take(blockIdx.x - lane_index() % blocks);
  __syncthreads();
#pragma unroll 1
  for (int index = threadIdx.x; index < round_up(tokens * kRuns, kWarp); index += blockDim.x) {
    const Place at{first.batch, first.row + index / kRuns, first.column + index % kRuns * kRun};
    const bool inside = index < tokens * kRuns && at.row < results.rows && columns_from(results, at) > 0;
    Run run = inside ? load_run(results, at) : Run{};
    store_quantized_result(band.out, at, run, inside);
  }
}

}  // namespace fourge::gpu::sm80
