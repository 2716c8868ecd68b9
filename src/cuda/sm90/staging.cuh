// A lane holds its results by token, so a warpgroup transposes them through shared memory, a few tokens
// at a time. `PerToken` is how many values a lane has of a token: two rows', or one after a gate.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/rows/run.cuh"
#include "cuda/sm90/config.cuh"

namespace fourge::gpu::sm90 {

template <class Config>
class Staging {
  static constexpr int kTokens = Config::kOutputTokens;

 public:
  FOURGE_DEVICE explicit Staging(typename Config::Shared& shared)
      : buffers_(shared.output[threadIdx.x / kWarpgroup]) {}

  // Two buffers take turns. Returns the one that was written.
  template <int Count>
  FOURGE_DEVICE uint8_t* put_sixteen_bit(fourge_type type, const float (&values)[Count]) {
    uint8_t* buffer = buffers_[turn_ ^= 1];
    if (type == FOURGE_BF16) {
      put_matrices<Bf16Element, Count / (kTokens / 4)>(values, buffer);
    } else {
      put_matrices<Fp16Element, Count / (kTokens / 4)>(values, buffer);
    }
    return buffer;
  }

  // Lines have 128 bytes, or 64 after a gate, and are swizzled as the copy engine expects.
  template <int PerToken>
  static FOURGE_DEVICE int chunk_offset(int token, int chunk) {
    return PerToken == 2 ? swizzled(token, chunk) : token * 64 + (chunk ^ (token / 2 % 4)) * 16;
  }

  // As fp32 the tokens fill both buffers.
  template <int Count>
  FOURGE_DEVICE void put_floats(const float (&values)[Count]) {
    constexpr int kPerToken = Count / (kTokens / 4);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int column = (own_warp() * kPerToken + i / 2 % kPerToken) * 8 + quad_index();
      float_slot(2 * lane_in_quad() + i % 2, column)[i / (2 * kPerToken) * 8 * kHalfRows] = values[i];
    }
  }

  // After put_floats(), calls body(token, column, run) from whole warps.
  template <class Body>
  FOURGE_DEVICE void for_each_run(bool gated, const Body& body) const {
    const int run_bits = gated ? 1 : 2;
    synchronize_warpgroup();
#pragma unroll 1
    for (int index = threadIdx.x % kWarpgroup; index < kTokens << run_bits; index += kWarpgroup) {
      const int token = index >> run_bits;
      const int column = (index - (token << run_bits)) * kRun;
      Run run;
#pragma unroll
      for (int i = 0; i < kRun; i += 4) {
        const float4 four = *reinterpret_cast<const float4*>(float_slot(token, column + i));
        run[i] = four.x, run[i + 1] = four.y, run[i + 2] = four.z, run[i + 3] = four.w;
      }
      body(token, column, run);
    }
    synchronize_warpgroup();
  }

 private:
  static FOURGE_DEVICE int own_warp() { return threadIdx.x / kWarp % 4; }

  // Four 8 x 8 matrices at a time.
  template <class Element, int PerToken>
  static FOURGE_DEVICE void put_matrices(const float* values, uint8_t* buffer) {
    constexpr int kMatrices = kTokens / 8 * PerToken;
    const int lane = lane_index() % (8 * kMatrices);
    const int own = PerToken == 2 ? chunk_offset<2>(lane / 16 * 8 + lane % 8, own_warp() * 2 + lane / 8 % 2)
                                  : chunk_offset<1>(lane, own_warp());
    const auto pair = [&](int matrix) { return Element::pack(values[2 * matrix], values[2 * matrix + 1]); };
#pragma unroll
    for (int i = 0; i < kMatrices; i += 4) {
      auto& target = *reinterpret_cast<cute::uint128_t*>(buffer + i * 512 + own);
      if constexpr (kMatrices == 2) {
        cute::SM90_U16x4_STSM_T::copy(pair(0), pair(1), target);
      } else {
        cute::SM90_U16x8_STSM_T::copy(pair(i), pair(i + 1), pair(i + 2), pair(i + 3), target);
      }
    }
  }

  [[nodiscard]] FOURGE_DEVICE float* float_slot(int token, int column) const {
    return reinterpret_cast<float*>(buffers_) + token * kHalfRows +
           (column ^ (token / 2 % 4 * 8) ^ (token % 2 * 4));
  }

  typename Config::OutputBuffers& buffers_;
  int turn_ = 0;
};

}  // namespace fourge::gpu::sm90
