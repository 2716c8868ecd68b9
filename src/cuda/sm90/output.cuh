// A warpgroup's results, on their way from registers to the output. A lane holds them by token, so
// they are transposed through shared memory, a few tokens at a time.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/finish.cuh"
#include "cuda/sm90/config.cuh"

namespace fourge::gpu::sm90 {

// `PerToken` is how many values a lane has of a token: two rows', or one after a gate.
template <class Config>
class Output {
  static constexpr int kTokens = Config::kOutputTokens;

 public:
  FOURGE_DEVICE Output(const Parameters& parameters, typename Config::Shared& shared)
      : parameters_(parameters),
        buffers_(shared.output[threadIdx.x / kWarpgroup]),
        finisher_(parameters.product) {}

  // Writes the results of kOutputTokens tokens from `at` on, where the warpgroup's columns start.
  template <int Count>
  FOURGE_DEVICE void store(Place at, const float (&values)[Count]) {
    if (parameters_.copies_output) {
      store_by_copy<Count / (kTokens / 4)>(at, values);
    } else {
      stage_floats<Count / (kTokens / 4)>(values);
    }
  }

  // After store(); apart from it so that the code is not repeated for gates.
  FOURGE_DEVICE void flush(Place at, bool gated) {
    if (parameters_.copies_output) return;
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
      finisher_.store({at.batch, at.row + token, at.column + column}, run,
                      at.row + token < parameters_.product.x.rows);
    }
    synchronize_warpgroup();
  }

  FOURGE_DEVICE void end() {
    wait_for_copies();  // shared memory must outlive them
    finisher_.end();
  }

 private:
  static FOURGE_DEVICE bool leads() { return threadIdx.x % kWarpgroup == 0; }
  static FOURGE_DEVICE int own_warp() { return threadIdx.x / kWarp % 4; }

  static FOURGE_DEVICE void wait_for_copies() {
    if (leads()) ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
  }

  // Four 8 x 8 matrices at a time, into lines of 128 bytes, or of 64 after a gate.
  template <class Element, int PerToken>
  static FOURGE_DEVICE void stage_sixteen_bit(const float* values, uint8_t* buffer) {
    constexpr int kMatrices = kTokens / 8 * PerToken;
    const int lane = lane_index() % (8 * kMatrices);
    const int own = PerToken == 2 ? swizzled(lane / 16 * 8 + lane % 8, own_warp() * 2 + lane / 8 % 2)
                                  : lane * 64 + (own_warp() ^ (lane / 2 % 4)) * 16;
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

  // The quick way, for a plain 16-bit output with aligned rows and nothing else to do.
  template <int PerToken>
  FOURGE_DEVICE void store_by_copy(Place at, const float* values) {
    uint8_t* buffer = buffers_[turn_ ^= 1];
    if (parameters_.product.out.tensor.type == FOURGE_BF16) {
      stage_sixteen_bit<Bf16Element, PerToken>(values, buffer);
    } else {
      stage_sixteen_bit<Fp16Element, PerToken>(values, buffer);
    }
    ptx::fence_proxy_async(ptx::space_shared);
    wait_for_copies();  // so that after this barrier the other buffer is free too
    synchronize_warpgroup();
    if (leads()) {
      ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &parameters_.out,
                                {2 * at.column, at.row, at.batch}, buffer);
      ptx::cp_async_bulk_commit_group();
    }
  }

  // As fp32 the tokens fill both buffers.
  [[nodiscard]] FOURGE_DEVICE float* float_slot(int token, int column) const {
    return reinterpret_cast<float*>(buffers_) + token * kHalfRows +
           (column ^ (token / 2 % 4 * 8) ^ (token % 2 * 4));
  }

  template <int PerToken>
  FOURGE_DEVICE void stage_floats(const float* values) {
#pragma unroll
    for (int i = 0; i < kTokens / 4 * PerToken; ++i) {
      const int column = (own_warp() * PerToken + i / 2 % PerToken) * 8 + quad_index();
      float_slot(2 * lane_in_quad() + i % 2, column)[i / (2 * PerToken) * 8 * kHalfRows] = values[i];
    }
  }

  const Parameters& parameters_;
  typename Config::OutputBuffers& buffers_;
  Finisher finisher_;
  int turn_ = 0;
};

}  // namespace fourge::gpu::sm90
