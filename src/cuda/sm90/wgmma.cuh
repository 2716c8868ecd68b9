// CUTLASS's wgmma wrappers, chosen by element type and tile.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <utility>

#include "cuda/elements.cuh"
#include "cuda/sm90/tile.cuh"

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
FOURGE_INSTRUCTIONS(8)
FOURGE_INSTRUCTIONS(16)
FOURGE_INSTRUCTIONS(24)
FOURGE_INSTRUCTIONS(32)
FOURGE_INSTRUCTIONS(40)
FOURGE_INSTRUCTIONS(48)
FOURGE_INSTRUCTIONS(64)
FOURGE_INSTRUCTIONS(80)
FOURGE_INSTRUCTIONS(96)
FOURGE_INSTRUCTIONS(128)
FOURGE_INSTRUCTIONS(144)
FOURGE_INSTRUCTIONS(160)
FOURGE_INSTRUCTIONS(192)
FOURGE_INSTRUCTIONS(224)
FOURGE_INSTRUCTIONS(256)
#undef FOURGE_INSTRUCTIONS

// Waits until at most `Running` batches are still being multiplied.
template <int Running, int Count>
FOURGE_DEVICE void wait_for_batches(float (&sums)[Count]) {
  cute::warpgroup_wait<Running>();
  if (Running == 0) pin(sums);
}

// Starts sums += weights x tokens, for the first 2 x Count of a stage's `Tokens`.
template <class Element, int Batch, int Tokens, int Count>
FOURGE_DEVICE void start_batch(const uint32_t (*weights)[4], const void* stage, float (&sums)[Count]) {
  // 128-byte swizzle, with groups of eight tokens 1024 bytes apart; addresses count 16 bytes.
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32;
  const uint32_t tokens = (shared_address(stage) & 0x3FFFF) / 16;
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < Batch; ++i) {
    const uint32_t address = tokens + (i / 4 * Tokens * kLineBytes + i % 4 * 32) / 16;
    const auto& w = weights[i];
    [&]<int... Index>(std::integer_sequence<int, Index...>) {
      Instruction<Element, 2 * Count>::fma(w[0], w[1], w[2], w[3], kLayout | address, sums[Index]...);
    }
    (std::make_integer_sequence<int, Count>{});
  }
  cute::warpgroup_commit_batch();
}

}  // namespace fourge::gpu::sm90
