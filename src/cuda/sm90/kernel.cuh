// Hopper's persistent product. Weights are wgmma's register operand, expanded on the way, and tokens
// its N. Two producer warps feed two consumer warpgroups, which take 64 weight rows each.
#pragma once

#include "cuda/sm90/exchange.cuh"
#include "cuda/sm90/mainloop.cuh"
#include "cuda/sm90/output.cuh"
#include "cuda/sm90/producers.cuh"

namespace fourge::gpu::sm90 {

template <class Config>
class Consumer {
  using Sums = typename Config::Sums;
  using Notes = TileNotes<Config::kTokens>;
  using Window = typename MainLoop<Config>::Window;

 public:
  FOURGE_DEVICE Consumer(const Parameters& parameters, typename Config::Shared& shared)
      : parameters_(parameters), shared_(shared) {}

  FOURGE_DEVICE void run() {
    MainLoop<Config> loop(parameters_.product.w, shared_);
    Output<Config> output(parameters_, shared_);
    typename Config::NoteCursor note_cursor(shared_.note_barriers);
    WorkQueue queue = own_work<Config>(parameters_);
    Work work;
    bool more = queue.next(work);
    wait_for_earlier_kernels();
    let_next_kernel_start();
    for (; more; more = queue.next(work)) {
      Window windows[2] = {Window(shared_.table), Window(shared_.table)};
      Sums sums = {};
      loop.multiply(work.first_step, work.end_step, windows, sums);

      note_cursor.wait_until_full();
      const Notes& notes = shared_.notes[note_cursor.stage()];
      const Origin origin = notes.origin;
      const int parts = notes.parts;
      apply_scales(notes, windows, sums);
      note_cursor.advance();
      note_cursor.release_previous();
      if (parts == kPublishes) {
        publish(parameters_.exchange, sums);
      } else {
        collect<Config::kCluster>(parameters_.exchange, parts, sums);
        output.store(origin, sums);
      }
    }
    output.finish();
  }

 private:
  FOURGE_DEVICE void apply_scales(const Notes& notes, const Window (&windows)[2], Sums& sums) const {
    if (parameters_.product.x.global_scale != nullptr) {
#pragma unroll
      for (int i = 0; i < Config::kTokens / 2; i += 4) {
        const float2 scales = reinterpret_cast<const float2*>(notes.token_scales)[i + lane_in_quad()];
        sums[i] *= scales.x, sums[i + 1] *= scales.y, sums[i + 2] *= scales.x, sums[i + 3] *= scales.y;
      }
    }
    const auto factor = [&](int r) {
      return windows[r].restore(notes.row_scales[own_row() + 8 * r]) * parameters_.product.alpha;
    };
    const float factors[2] = {factor(0), factor(1)};
    const float biases[2] = {notes.biases[own_row()], notes.biases[own_row() + 8]};
#pragma unroll
    for (int i = 0; i < Config::kTokens / 2; ++i)
      sums[i] = fmaf(sums[i], factors[row_of_sum(i)], biases[row_of_sum(i)]);
  }

  const Parameters& parameters_;
  typename Config::Shared& shared_;
};

template <int Cluster>
FOURGE_DEVICE void synchronize_cluster() {
  if constexpr (Cluster == 1) {
    __syncthreads();
  } else {
    ptx::barrier_cluster_arrive();
    ptx::barrier_cluster_wait();
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    product_kernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename Config::Shared*>(memory);
  const int warp = warp_index();
  if (threadIdx.x == kConsumerThreads) prefetch_weights<Config>(parameters);
  if (threadIdx.x == kConsumerThreads + kWarp) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&parameters.x));
    if (parameters.copies_output) asm volatile("prefetch.tensormap [%0];" ::"l"(&parameters.out));
    shared.weight_barriers.initialize();
    shared.token_barriers.initialize();
    shared.note_barriers.initialize();
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  shared.table.fill();
  synchronize_cluster<Config::kCluster>();

  if (warp >= kConsumerWarps) {
    if constexpr (Config::kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (threadIdx.x == kConsumerThreads) load_weights<Config>(parameters, shared);
    if (warp == kConsumerWarps + 1) load_tokens_and_notes<Config>(parameters, shared);
  } else {
    if constexpr (Config::kMovesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    Consumer<Config>(parameters, shared).run();
  }
  // The other block may still be releasing stages here.
  if constexpr (Config::kCluster > 1) {
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    ptx::barrier_cluster_wait();
  }
}

}  // namespace fourge::gpu::sm90
