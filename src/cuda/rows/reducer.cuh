// Sums and maxima over a block of whole warps, in a fixed order and with one barrier each.
#pragma once

#include "cuda/primitives.cuh"

namespace fourge::gpu {

// Every thread of the block makes one, and makes the same calls.
class BlockReducer {
 public:
  // The slots of warps that do not exist stay zero.
  FOURGE_DEVICE BlockReducer() {
    __shared__ __align__(2 * kSetBytes) uint32_t sets[2][2][kWarp];
    if (threadIdx.x < kWarp && threadIdx.x >= blockDim.x / kWarp) {
      for (auto& set : sets) set[0][threadIdx.x] = set[1][threadIdx.x] = 0;
    }
    slot_ = shared_address(&sets[0][lane_index() / kHalfWarp][threadIdx.x / kWarp]);
    pin(slot_);
  }

  FOURGE_DEVICE uint32_t largest(uint32_t value) {
    const uint32_t slots = share(__reduce_max_sync(kAllLanes, value));
    return __reduce_max_sync(kAllLanes, read_shared<uint32_t>(slots + 4 * lane_index()));
  }

  // Each half of a warp works on one of the two sums.
  FOURGE_DEVICE float2 sums(float2 values) {
    const bool upper = (slot_ & kSetBytes / 2) != 0;
    float total = __fadd_rn(upper ? values.y : values.x,
                            __shfl_xor_sync(kAllLanes, upper ? values.x : values.y, kHalfWarp));
#pragma unroll
    for (int apart = kHalfWarp / 2; apart > 0; apart /= 2) total += __shfl_xor_sync(kAllLanes, total, apart);
    const uint32_t slots = share(bits_of(total));
    total = sum_of_eight(slots);
    if (blockDim.x > 8 * kWarp)
      total += sum_of_eight(slots + 32) + sum_of_eight(slots + 64) + sum_of_eight(slots + 96);
    return {__shfl_sync(kAllLanes, total, 0), __shfl_sync(kAllLanes, total, kHalfWarp)};
  }

 private:
  static constexpr int kHalfWarp = kWarp / 2;
  static constexpr uint32_t kSetBytes = 2 * kWarp * sizeof(uint32_t);

  static FOURGE_DEVICE float sum_of_eight(uint32_t address) {
    const float4 a = read_shared<float4>(address);
    const float4 b = read_shared<float4>(address + sizeof(float4));
    return ((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w));
  }

  // Returns where every warp's value is, for this half of the lanes. Two sets of slots take turns: a
  // warp can be only one barrier ahead of those still reading.
  FOURGE_DEVICE uint32_t share(uint32_t of_half_warp) {
    slot_ ^= kSetBytes;
    if (threadIdx.x % kHalfWarp == 0) *static_cast<uint32_t*>(__cvta_shared_to_generic(slot_)) = of_half_warp;
    __syncthreads();
    return slot_ & -(kSetBytes / 2);
  }

  uint32_t slot_;  // the shared address that this half of a warp wrote last
};

}  // namespace fourge::gpu
