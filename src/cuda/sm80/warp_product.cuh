// A warp's part of the mma.sync product, exact in 16 bits. Weights are the instruction's 16 rows, tokens
// its 8 columns.
#pragma once

#include "cuda/scale_window.cuh"
#include "cuda/sm80/loaders.cuh"

namespace fourge::gpu::sm80 {

// `Tokens` has fetch(stage) and read(stage, eight, word), as TokenLoader does.
template <class Config, class Tokens>
class WarpProduct {
  using Element = typename Config::Element;
  using Window = ScaleWindow<typename Config::Format, Element>;
  static constexpr int kGroups = Config::kRowGroups;
  static constexpr int kStages = Config::kStages;

 public:
  FOURGE_DEVICE WarpProduct(const Product& product, Origin tile, Steps steps,
                            const typename Config::Table& table, const Tokens& tokens, float* team_memory)
      : weights_(product, tile.batch, tile.group + own_group(), steps,
                 shared_address(team_memory) + Config::kStageTokenBytes + own_group() * kGroupBytes),
        tokens_(tokens),
        team_memory_(team_memory),
        count_(steps.count(product.w.columns)) {
    for_each_row([&](int group, int half) { windows_[group][half] = Window(table); });
    pin(count_);
  }

  FOURGE_DEVICE WeightLoader<Config>& weights() { return weights_; }

  FOURGE_DEVICE void start() {
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage * Config::kStageBytes);
  }

  // start() in two halves, for tokens that are not ready yet.
  FOURGE_DEVICE void start_weights() {
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) weights_.fetch(stage * Config::kStageBytes);
  }

  FOURGE_DEVICE void start_tokens() {
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) fetch_tokens(stage * Config::kStageBytes);
  }

  FOURGE_DEVICE void run() {
    uint32_t stage = 0;
    uint32_t free_stage = (kStages - 1) * Config::kStageBytes;
#pragma unroll 1
    for (uint32_t left = count_; left > 0; --left) {
      wait_for_copies<kStages - 2>();
      fetch(free_stage);
      multiply(stage);
      free_stage = stage;
      stage = stage == (kStages - 1) * Config::kStageBytes ? 0 : stage + Config::kStageBytes;
    }
    wait_for_copies<0>();
  }

  FOURGE_DEVICE void leave_sums() const {
    for_each_row([&](int group, int half) {
      const float factor = Window::Policy::kMoves ? windows_[group][half].restore(1) : 1;
      const int row = (own_group() + group) * 16 + half * 8 + quad_index();
#pragma unroll
      for (int i = 0; i < 2 * Config::kTokenGroups; ++i) {
        const int token = i / 2 * 8 + 2 * lane_in_quad() + i % 2;
        if (token < Config::kTokens)
          team_memory_[Config::sum_slot(token, row)] = sums_[group][i / 2 * 4 + 2 * half + i % 2] * factor;
      }
    });
  }

 private:
  static FOURGE_DEVICE int own_group() { return threadIdx.x / kWarp % Config::kRowWarps * kGroups; }

  template <class Body>
  static FOURGE_DEVICE void for_each_row(const Body& body) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) body(i / 2, i % 2);
  }

  FOURGE_DEVICE void fetch(uint32_t stage) {
    weights_.fetch(stage);
    fetch_tokens(stage);
  }

  FOURGE_DEVICE void fetch_tokens(uint32_t stage) {
    tokens_.fetch(stage);
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // Until all but the team's `Pending` latest fetches have arrived.
  template <int Pending>
  static FOURGE_DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
    Config::kSplitsK ? __syncwarp() : __syncthreads();
  }

  FOURGE_DEVICE void multiply(uint32_t stage) {
    uint4 chunks[kGroups][2];
    uint32_t scales[kGroups][2][1];
    for_each_row([&](int group, int half) {
      chunks[group][half] = weights_.codes(stage, group, half);
      scales[group][half][0] = weights_.scales(stage, group, half, kStages);
    });
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (Window::Policy::kMoves && __any_sync(kAllLanes, misses_any(windows_[group], scales[group]))) {
        move_windows(windows_[group], scales[group], sums_[group]);
      }
    }
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t pairs[kGroups][2][4];
      for_each_row([&](int group, int half) {
        const uint32_t codes = word_of(chunks[group][half], word);
        Element::expand_word(codes, windows_[group][half].entry(scales[group][half][0], word / 2),
                             pairs[group][half]);
      });
#pragma unroll
      for (int eight = 0; eight < Config::kTokenGroups; ++eight)
        multiply_word(pairs, tokens_.read(stage, eight, word), eight);
    }
  }

  // The weights come as pairs (i, i + 4), so the tokens' values are paired to match.
  FOURGE_DEVICE void multiply_word(const uint32_t (&pairs)[kGroups][2][4], uint4 values, int eight) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t low = word_of(values, i / 2);
      const uint32_t high = word_of(values, i / 2 + 2);
      const uint32_t even = permute_bytes(low, high, 0x5410);
      const uint32_t odd = permute_bytes(low, high, 0x7632);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const auto& w = pairs[group];
        float* s = sums_[group] + 4 * eight;
        Config::Mma::fma(s[0], s[1], s[2], s[3], w[0][i], w[1][i], w[0][i + 1], w[1][i + 1], even, odd, s[0],
                         s[1], s[2], s[3]);
      }
    }
  }

  WeightLoader<Config> weights_;
  Tokens tokens_;
  float* team_memory_;
  uint32_t count_;  // of steps
  Window windows_[kGroups][2];
  float sums_[kGroups][4 * Config::kTokenGroups] = {};
};

}  // namespace fourge::gpu::sm80
