// The launch after the grouped products. A thread adds a run of one token's terms, in the order of its slots.
#include "cuda/moe/kernels.hpp"
#include "cuda/rows/run.cuh"

namespace fourge::gpu {
namespace {

constexpr int kThreads = 128;

struct Job {
  fourge_tensor terms;  // weighted already, in aligned rows of whole runs
  fourge_tensor bias, residual, out;
  fourge_routing routing;
  const int* places;
  int experts;
  bool weighs_bias;
  uint32_t blocks_per_token;
};

// Lane j holds slot j's place.
template <class Bits>
FOURGE_DEVICE Run add_terms(const Job& job, Place at, int own_place) {
  constexpr int kAtOnce = 16 / sizeof(Bits);
  const int slots = top_k(job.routing);
  Run sum{};
#pragma unroll 1
  for (int first = 0; first < slots; first += kAtOnce) {
    PackedRun<Bits> terms[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int place = __shfl_sync(kAllLanes, own_place, first + i);
      if (place >= 0 && columns_from(job.out, at) > 0)
        terms[i] = PackedRun<Bits>::template load_aligned<true>(
            PackedRun<Bits>::address(job.terms, {0, place, at.column}));
    }
#pragma unroll
    for (const auto& term : terms) {
      if constexpr (sizeof(Bits) == 4) {
        sum += bit_cast<Run>(term);
      } else {
        sum += widen(job.terms.type, term);
      }
    }
  }
  return sum;
}

// Out of line, since a call's time for few tokens is mostly that of fetching its instructions.
__device__ __noinline__ Run add_biases(const Job& job, Place at, Run sum) {
  const int pair = at.row * top_k(job.routing) + min(lane_index(), top_k(job.routing) - 1);
  const int own_expert = expert_of(job.routing, pair, job.experts);
  const float own_weight = job.weighs_bias ? routing_weight(job.routing, pair) : 1;
#pragma unroll 2
  for (int slot = 0; slot < top_k(job.routing); ++slot) {
    const int expert = __shfl_sync(kAllLanes, own_expert, slot);
    const float weight = __shfl_sync(kAllLanes, own_weight, slot);
    if (expert < 0) continue;
    Run bias = load_run(job.bias, {job.bias.batches == 1 ? 0 : expert, 0, at.column});
    bias *= weight;
    sum += bias;
  }
  return sum;
}

template <class Bits>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ Job job) {
  const Place at{0, static_cast<int>(blockIdx.x / job.blocks_per_token),
                 static_cast<int>(blockIdx.x % job.blocks_per_token * kThreads + threadIdx.x) * kRun};
  let_next_kernel_start();
  // The product ahead starts this kernel only once the sorting has ended.
  const int slots = top_k(job.routing);
  const int place = lane_index() < slots ? job.places[at.row * slots + lane_index()] : FOURGE_NO_EXPERT;
  const bool bad = __any_sync(kAllLanes, place == kBadExpert);
  wait_for_earlier_kernels();
  Run sum = add_terms<Bits>(job, at, place);
  if (job.bias.type != FOURGE_NONE && slots > 0) sum = add_biases(job, at, sum);
  if (job.residual.type != FOURGE_NONE) sum += load_run(job.residual, at);
  if (bad) sum *= float_of(kNanBits);
  store_run(job.out, at, sum);
}

}  // namespace

void combine(const Queue& queue, const MoeCall& call, const fourge_tensor& terms, const int* places) {
  const auto blocks_per_token =
      static_cast<uint32_t>(ceil_div(larger<int64_t>(call.out.columns, 1), kThreads * kRun));
  queue.launch(terms.type == FOURGE_FP32 ? combine_kernel<uint32_t> : combine_kernel<uint16_t>,
               {dim3(token_count(call.routing) * blocks_per_token), kThreads},
               {terms, call.down.bias, call.residual, call.out, call.routing, places,
                static_cast<int>(call.down.w.batches), call.weights_on_input == 0, blocks_per_token});
}

}  // namespace fourge::gpu
