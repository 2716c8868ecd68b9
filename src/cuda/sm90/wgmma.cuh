// CUTLASS's wgmma wrappers, chosen by element type and tile.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/sm90/decoders.cuh"

namespace fourge::gpu::sm90 {

template <class Element, int Tokens>
struct Instruction;

#define FOURGE_INSTRUCTIONS(N)                                                                              \
  template <>                                                                                               \
  struct Instruction<Fp8Element, N> : cute::SM90::GMMA::MMA_64x##N##x32_F32E4M3E4M3_RS_TN<> {};             \
  template <>                                                                                               \
  struct Instruction<Bf16Element, N> : cute::SM90::GMMA::MMA_64x##N##x16_F32BF16BF16_RS<kAlongK, kAlongK> { \
  };                                                                                                        \
  template <>                                                                                               \
  struct Instruction<Fp16Element, N> : cute::SM90::GMMA::MMA_64x##N##x16_F32F16F16_RS<kAlongK, kAlongK> {};

inline constexpr auto kAlongK = cute::SM90::GMMA::Major::K;
FOURGE_INSTRUCTIONS(16)
FOURGE_INSTRUCTIONS(32)
FOURGE_INSTRUCTIONS(64)
FOURGE_INSTRUCTIONS(128)
FOURGE_INSTRUCTIONS(256)
#undef FOURGE_INSTRUCTIONS

// Waits until at most `Running` slices are still being multiplied.
template <int Running, int Count>
FOURGE_DEVICE void wait_for_slices(float (&sums)[Count]) {
  cute::warpgroup_wait<Running>();
  if (Running == 0) pin(sums);
}

// Starts sums += weights x tokens for one slice.
template <class Element, int Count>
FOURGE_DEVICE void start_slice(Fragments& weights, const uint8_t* tokens, float (&sums)[Count]) {
  // 128-byte swizzle, with groups of eight tokens 1024 bytes apart; addresses count 16 bytes.
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32;
  // Said to be the same in all lanes, it moves to a uniform register once rather than four times.
  const uint32_t address = __shfl_sync(kAllLanes, (shared_address(tokens) & 0x3FFFF) / 16, 0);
  pin(weights);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    [&]<int... Index>(std::integer_sequence<int, Index...>) {
      Instruction<Element, 2 * Count>::fma(weights[i][0], weights[i][1], weights[i][2], weights[i][3],
                                           kLayout | (address + 2 * i), sums[Index]...);
    }
    (std::make_integer_sequence<int, Count>{});
  }
  cute::warpgroup_commit_batch();
}

}  // namespace fourge::gpu::sm90
