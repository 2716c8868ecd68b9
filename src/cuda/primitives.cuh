// Small instructions that every kernel family uses.
#pragma once

#include <cstdint>

#include "format/scalar.hpp"

#define FOURGE_DEVICE __device__ __forceinline__

namespace fourge::gpu {

inline constexpr int kWarp = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

FOURGE_DEVICE int lane_index() { return threadIdx.x % kWarp; }

// Tells the compiler that a warp's lanes agree on a value, so that it can use uniform registers.
FOURGE_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
FOURGE_DEVICE int warp_index() { return uniform(threadIdx.x / kWarp); }

// In a tensor core's fragments, a quad of lanes shares weight rows `quad` and `quad + 8`.
FOURGE_DEVICE int quad_index() { return lane_index() / 4; }
FOURGE_DEVICE int lane_in_quad() { return threadIdx.x % 4; }

// Before this a kernel may only prefetch, since the kernel ahead of it may be writing its weights. The
// exception is a later launch of the same call, where one before it triggers only after its own wait.
FOURGE_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

FOURGE_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// The address and the size are multiples of 16.
FOURGE_DEVICE void prefetch_to_l2([[maybe_unused]] const void* address, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// This thread's cp.async copies.
FOURGE_DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Makes the compiler compute a value before this point, and its uses after it.
FOURGE_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
FOURGE_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

template <class T, int Count>
FOURGE_DEVICE void pin(T (&values)[Count]) {
#pragma unroll
  for (T& value : values) pin(value);
}

FOURGE_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class T>
FOURGE_DEVICE T read_shared(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

// Unlike __byte_perm, this does not spend an instruction on masking the selector.
FOURGE_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// The bits of `ones` where the mask is set, and of `zeros` elsewhere, in one instruction.
FOURGE_DEVICE uint32_t select_bits(uint32_t mask, uint32_t ones, uint32_t zeros) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(result) : "r"(ones), "r"(mask), "r"(zeros));
  return result;
}

FOURGE_DEVICE uint32_t word_of(uint4 words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

FOURGE_INLINE bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace fourge::gpu
