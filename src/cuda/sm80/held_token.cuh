// A pair's token that cannot just be copied, in place of a TokenLoader. A warp brings the columns of all its
// steps into shared memory at once, working on them as it does, so that no launch has to prepare them.
#pragma once

#include "cuda/moe/input_row.cuh"
#include "cuda/moe/kernels.hpp"
#include "cuda/sm80/loaders.cuh"

namespace fourge::gpu::sm80 {

// A step's 16 chunks lie so that a quad reads four adjacent ones. A split token's low part follows them.
FOURGE_DEVICE int held_chunk(int chunk) { return (chunk % 4 * 4 + chunk / 4) * 16; }

FOURGE_DEVICE void hold_run(fourge_type type, uint32_t step, const Run& run) {
  const auto [words] = narrow_run(type, run);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    *static_cast<uint4*>(__cvta_shared_to_generic(step + held_chunk(lane_index() % 8 * 2 + i))) = {
        words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
  }
}

// Eight lanes take a step. Returns the token's scale.
template <fourge_type Type>
__device__ __noinline__ float prepare_token(const ExpertInput& input, int x_row, int pair, int expert,
                                            Steps steps, uint32_t memory) {
  const InputRow row(input, x_row, pair, expert);
  const int columns = static_cast<int>(input.x.columns);
  uint32_t peak = 0;
  if (row.needs_peak()) {
#pragma unroll 1
    for (int column = lane_index() * kRun; column < columns; column += kWarp * kRun)
      peak = max(peak, row.load({0, 0, column}).finite_peak());
    peak = __reduce_max_sync(kAllLanes, peak);
  }
  const float scale = row.scale(peak);
  const int count = steps.count(columns);
#pragma unroll 1
  for (int first = 0; first < count; first += 4) {
    const int step = first + lane_index() / 8;
    const int column = (steps.first + step * steps.stride) * kStep + lane_index() % 8 * kRun;
    const Run run = row.sixteen_bit(row.load({0, 0, column}), scale);
    if (step >= count) continue;
    if (splits(input)) {
      const SplitRun parts(run);
      hold_run(Type, memory + 2 * step * kTokenBytes, parts.high);
      hold_run(Type, memory + (2 * step + 1) * kTokenBytes, parts.low);
    } else {
      hold_run(Type, memory + step * kTokenBytes, run);
    }
  }
  return scale;
}

template <class Config>
class HeldToken {
  static constexpr fourge_type kType =
      std::is_same_v<typename Config::Element, Bf16Element> ? FOURGE_BF16 : FOURGE_FP16;

 public:
  // The product fetches a whole ring of stages before it reads the first.
  FOURGE_DEVICE HeldToken(const PairProduct& product, Steps steps, uint32_t memory)
      : input_(product.input),
        steps_(steps),
        memory_(memory),
        step_bytes_(product.split_tokens ? 2 * kTokenBytes : kTokenBytes),
        next_(memory + 16 * lane_in_quad() + quad_index() % 2 * (step_bytes_ - kTokenBytes) -
              Config::kStages * step_bytes_) {}

  // Returns the token's scale.
  FOURGE_DEVICE float prepare(int x_row, int pair, int expert) const {
    return prepare_token<kType>(input_, x_row, pair, expert, steps_, memory_);
  }

  FOURGE_DEVICE void fetch(uint32_t /*stage*/) { next_ += step_bytes_; }

  [[nodiscard]] FOURGE_DEVICE uint4 read(uint32_t /*stage*/, int /*eight*/, int word) const {
    return read_shared<uint4>(next_ + 64 * word);
  }

 private:
  const ExpertInput& input_;
  Steps steps_;
  uint32_t memory_, step_bytes_, next_;
};

}  // namespace fourge::gpu::sm80
