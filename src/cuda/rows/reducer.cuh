// Sums and maxima over a block of whole warps, in a fixed order and with one barrier each.
#pragma once

#include "cuda/primitives.cuh"

namespace fourge::gpu {

// Every thread of the block makes one, and makes the same calls.
class BlockReducer {
 public:
  // The slots of warps that do not exist stay zero.
  FOURGE_DEVICE BlockReducer() {
    if (threadIdx.x < kWarp && threadIdx.x >= blockDim.x / kWarp)
      slots()[threadIdx.x] = slots()[kWarp + threadIdx.x] = 0;
  }

  FOURGE_DEVICE uint32_t largest(uint32_t value) {
    return __reduce_max_sync(kAllLanes, share(__reduce_max_sync(kAllLanes, value))[lane_index()]);
  }

  FOURGE_DEVICE float sum(float value) {
#pragma unroll
    for (int apart = kWarp / 2; apart > 0; apart /= 2)
      value = __fadd_rn(value, __shfl_xor_sync(kAllLanes, value, apart));
    const auto* fours = reinterpret_cast<const uint4*>(share(bits_of(value)));
    float total = sum_of(fours[0]) + sum_of(fours[1]);
    if (blockDim.x > 8 * kWarp) {
#pragma unroll
      for (int i = 2; i < kWarp / 4; ++i) total += sum_of(fours[i]);
    }
    return total;
  }

 private:
  static FOURGE_DEVICE uint32_t* slots() {
    __shared__ __align__(16) uint32_t memory[2 * kWarp];
    return memory;
  }

  static FOURGE_DEVICE float sum_of(uint4 bits) {
    return (float_of(bits.x) + float_of(bits.y)) + (float_of(bits.z) + float_of(bits.w));
  }

  // Two sets of slots take turns: a warp can be only one barrier ahead of those still reading.
  FOURGE_DEVICE const uint32_t* share(uint32_t of_warp) {
    turn_ ^= kWarp;
    uint32_t* set = slots() + turn_;
    if (lane_index() == 0) set[threadIdx.x / kWarp] = of_warp;
    __syncthreads();
    return set;
  }

  uint32_t turn_ = 0;
};

}  // namespace fourge::gpu
