// Adding up a tile whose K was split between blocks. Each warp deals with the same warp of the others.
#pragma once

#include "cuda/sm90/config.cuh"

namespace fourge::gpu::sm90 {

FOURGE_DEVICE int exchange_slot(int block) { return block * kConsumerWarps + threadIdx.x / kWarp; }

template <int Count>
FOURGE_DEVICE void publish(const Exchange& exchange, const float (&sums)[Count]) {
  float4* own = exchange.sums + exchange_slot(blockIdx.x) * (Count / 4 * kWarp) + lane_index();
#pragma unroll
  for (int i = 0; i < Count; i += 4)
    __stcg(own + i / 4 * kWarp, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
  __syncwarp();
  if (lane_index() == 0) exchange.flags.raise(exchange_slot(blockIdx.x));
}

// The parts come from the clusters just before this one, and are added nearest first.
template <int Cluster, int Count>
FOURGE_DEVICE void collect(const Exchange& exchange, int parts, float (&sums)[Count]) {
  for (int first = 0; first < parts; first += kWarp) {
    const int part = min(first + lane_index(), parts - 1);
    exchange.flags.take(exchange_slot(blockIdx.x - (part + 1) * Cluster));
  }
  __syncwarp();
  // Each round trip to L2 brings as many parts as the registers allow.
  constexpr int kTogether = larger(32 / Count, 1);
  for (int first = 0; first < parts; first += kTogether) {
#pragma unroll
    for (int i = 0; i < kTogether * Count; i += 4) {
      const int part = first + i / Count;
      const float4* theirs = exchange.sums +
                             exchange_slot(blockIdx.x - (part + 1) * Cluster) * (Count / 4 * kWarp) +
                             lane_index();
      const float4 s = part < parts ? __ldcg(theirs + i % Count / 4 * kWarp) : float4{};
      float* own = sums + i % Count;
      own[0] += s.x, own[1] += s.y, own[2] += s.z, own[3] += s.w;
    }
  }
}

}  // namespace fourge::gpu::sm90
