// A warpgroup's 64 rows of results, on their way from registers to the output. A lane holds them by
// token, so they are transposed through two buffers in shared memory, a few tokens at a time.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/epilogue.cuh"
#include "cuda/rows/run.cuh"
#include "cuda/sm90/config.cuh"

namespace fourge::gpu::sm90 {

template <class Config>
class Output {
  static constexpr int kTokens = Config::kOutputTokens;
  using Sums = typename Config::Sums;

 public:
  FOURGE_DEVICE Output(const Parameters& parameters, typename Config::Shared& shared)
      : parameters_(parameters), group_(warp_index() / 4), buffers_(shared.output[group_]) {}

  FOURGE_DEVICE void store(Origin at, const Sums& sums) {
    at.row += group_ * (kRows / 2);
    if (at.row >= parameters_.product.w.rows) return;
    parameters_.copies_output ? store_by_copy(at, sums) : store_by_runs(at, sums);
  }

  // Shared memory must outlive the last copy's read of it.
  FOURGE_DEVICE void finish() const {
    if (leads()) ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
  }

 private:
  static FOURGE_DEVICE bool leads() { return threadIdx.x % kWarpgroup == 0; }
  FOURGE_DEVICE uint8_t* next_buffer() { return buffers_[turn_ ^= 1]; }

  template <class Element>
  static FOURGE_DEVICE void stage_sixteen_bit(const float (&v)[kTokens / 2], uint8_t* buffer) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kTokens / 2; i += 8) {
      auto* target = reinterpret_cast<cute::uint128_t*>(
          buffer + 2 * i * kLineBytes +
          swizzled(lane / 16 * 8 + lane % 8, threadIdx.x / kWarp % 4 * 2 + lane / 8 % 2));
      cute::SM90_U16x8_STSM_T::copy(Element::pack(v[i], v[i + 1]), Element::pack(v[i + 2], v[i + 3]),
                                    Element::pack(v[i + 4], v[i + 5]), Element::pack(v[i + 6], v[i + 7]),
                                    *target);
    }
  }

  // The quick way, for 16-bit outputs with aligned rows.
  FOURGE_DEVICE void store_by_copy(Origin at, const Sums& sums) {
    const Product& product = parameters_.product;
#pragma unroll
    for (int first = 0; first < Config::kTokens; first += kTokens) {
      if (at.token + first >= product.x.rows) break;
      float values[kTokens / 2];
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) values[i] = sums[first / 2 + i];
      activate<QuickSigmoid>(product.activation, values);
      uint8_t* buffer = next_buffer();
      product.out.type == FOURGE_BF16 ? stage_sixteen_bit<Bf16Element>(values, buffer)
                                      : stage_sixteen_bit<Fp16Element>(values, buffer);
      ptx::fence_proxy_async(ptx::space_shared);
      finish();  // so that after this barrier the other buffer is free too
      synchronize_warpgroup();
      if (leads()) {
        ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &parameters_.out,
                                  {2 * at.row, at.token + first, at.batch}, buffer);
        ptx::cp_async_bulk_commit_group();
      }
    }
  }

  // For any output: staged as fp32, from where each thread takes a run of one token.
  FOURGE_DEVICE void store_by_runs(Origin at, const Sums& sums) {
    constexpr int kHeld = kTokens / 2;
    const Product& product = parameters_.product;
    const auto slot = [](int token, int row) {
      return token * 64 + (row ^ (token / 2 % 4 * 8) ^ (token % 2 * 4));
    };
    const int own_row = threadIdx.x / kWarp % 4 * 16 + quad_index();
    const int own_token = threadIdx.x % kWarpgroup / 4;
#pragma unroll 1
    for (int first = 0; first < Config::kTokens && at.token + first < product.x.rows; first += kHeld) {
      auto* buffer = reinterpret_cast<float*>(next_buffer());
#pragma unroll
      for (int i = 0; i < Config::kTokens / 2; ++i) {
        const int token = i % (kHeld / 2) / 4 * 8 + 2 * lane_in_quad() + i % 2;
        if (i / (kHeld / 2) * kHeld == first) buffer[slot(token, own_row + 8 * row_of_sum(i))] = sums[i];
      }
      synchronize_warpgroup();
      if (own_token >= kHeld || at.token + first + own_token >= product.x.rows) continue;
      Run run;
#pragma unroll
      for (int i = 0; i < kRun; i += 4) {
        const float4 four =
            *reinterpret_cast<const float4*>(buffer + slot(own_token, kRun * lane_in_quad() + i));
        run[i] = four.x, run[i + 1] = four.y, run[i + 2] = four.z, run[i + 3] = four.w;
      }
      activate<AccurateSigmoid>(product.activation, run.values);
      store_run(product.out, {at.batch, at.token + first + own_token, at.row + kRun * lane_in_quad()}, run);
    }
  }

  const Parameters& parameters_;
  int group_;
  typename Config::OutputBuffers& buffers_;
  int turn_ = 0;
};

}  // namespace fourge::gpu::sm90
