// A warpgroup's results, on their way to a dense product's output.
#pragma once

#include "cuda/finish.cuh"
#include "cuda/sm90/staging.cuh"

namespace fourge::gpu::sm90 {

template <class Config>
class Output {
 public:
  FOURGE_DEVICE Output(const Parameters& parameters, typename Config::Shared& shared)
      : parameters_(parameters), staging_(shared), finisher_(parameters.product) {}

  // Writes the results of kOutputTokens tokens from `at` on, where the warpgroup's columns start.
  template <int Count>
  FOURGE_DEVICE void store(Place at, int /*end*/, const float (&values)[Count]) {
    if (parameters_.copies_output) {
      copy_out(at, staging_.put_sixteen_bit(parameters_.product.out.tensor.type, values));
    } else {
      staging_.put_floats(values);
    }
  }

  // For a Shortcut.
  template <bool Gated, int Count>
  FOURGE_DEVICE void store_bf16(Place at, int /*end*/, const float (&values)[Count]) {
    copy_out(at, staging_.put_sixteen_bit(FOURGE_BF16, values));
  }

  // After store(); apart from it so that the code is not repeated for gates.
  FOURGE_DEVICE void flush(Place at, int end, bool gated) {
    if (parameters_.copies_output) return;
    staging_.for_each_run(gated, [&](int token, int column, Run& run) {
      finisher_.store({at.batch, at.row + token, at.column + column}, run, at.row + token < end);
    });
  }

  FOURGE_DEVICE void end() {
    wait_for_copies();  // shared memory must outlive them
    finisher_.end();
  }

 private:
  static FOURGE_DEVICE bool leads() { return threadIdx.x % kWarpgroup == 0; }

  static FOURGE_DEVICE void wait_for_copies() {
    if (leads()) ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
  }

  // The quick way, for a plain 16-bit output with aligned rows and nothing else to do.
  FOURGE_DEVICE void copy_out(Place at, const uint8_t* buffer) {
    ptx::fence_proxy_async(ptx::space_shared);
    wait_for_copies();  // so that after this barrier the other buffer is free too
    synchronize_warpgroup();
    if (leads()) {
      ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &parameters_.out,
                                {2 * at.column, at.row, at.batch}, buffer);
      ptx::cp_async_bulk_commit_group();
    }
  }

  const Parameters& parameters_;
  Staging<Config> staging_;
  Finisher finisher_;
};

}  // namespace fourge::gpu::sm90
