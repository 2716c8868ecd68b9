// A consumer warpgroup's loop over K.
//
// A warp stalls at a wgmma until the tensor core has taken the one before, so it cannot expand weights
// behind its own instructions. The two warpgroups take turns instead: one expands a round while the
// other's runs. Rounds are long, so that the waits between them count for little.
#pragma once

#include "cuda/sm90/config.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fourge::gpu::sm90 {

template <class Config>
class MainLoop {
  using Decoder = typename Config::Decoder;
  static constexpr int kStagesPerRound = kSlicesPerRound / Config::kSlicesPerStage;

 public:
  FOURGE_DEVICE MainLoop(const Product& product, typename Config::Shared& shared)
      : shared_(shared),
        weights_(shared.weight_barriers),
        tokens_(shared.token_barriers),
        decoder_(product) {}

  // Waits for a tile's first stage, and returns its label's tokens.
  FOURGE_DEVICE int begin_tile(int first_step) {
    weights_.wait_until_full();
    const StageLabel& label = shared_.labels[weights_.stage()];
    const int tokens = label.tokens;
    decoder_.begin_tile(shared_.table, label, stage(), first_step);
    // Every tile moves its windows here, so the loop's code for that stays out of the instruction cache.
    float none[1];
    if constexpr (Config::kGrouped) decoder_.adjust(none, false);
    return tokens;
  }

  template <int Count>
  FOURGE_DEVICE void multiply(int first_step, int end_step, float (&sums)[Count]) {
    for (int step = first_step; step < end_step; ++step) {
      decoder_.adjust(sums, step > first_step);
#pragma unroll
      for (int round = 1; round <= Decoder::kRounds; ++round) {
        Fragments fragments;
        const uint32_t loaded = decoder_.expand(stage(), round - 1, fragments);
        if (round == Decoder::kRounds) weights_.release_after(loaded), weights_.advance();
        start_round(fragments, sums);
        if (round == Decoder::kRounds && step + 1 < end_step) {
          weights_.wait_until_full();
          decoder_.open(stage(), step + 1);
        }
        wait_for_batches<0>(sums);
        tokens_.release(), tokens_.advance();
      }
    }
  }

  [[nodiscard]] FOURGE_DEVICE const Decoder& decoder() const { return decoder_; }

 private:
  [[nodiscard]] FOURGE_DEVICE uint32_t stage() const {
    return shared_address(&shared_.weights[weights_.stage()]);
  }

  // Leaves the last stage of tokens held.
  template <int Count>
  FOURGE_DEVICE void start_round(Fragments& fragments, float (&sums)[Count]) {
    constexpr int kBatch = 4 * Config::kSlicesPerStage;
    pin(fragments);
    pin(sums);
    tokens_.wait_until_full();
    start_batch<typename Config::Element, kBatch, Config::kTokens>(fragments, shared_.tokens[tokens_.stage()],
                                                                   sums);
    if constexpr (kStagesPerRound == 2) {
      const auto first = tokens_;
      tokens_.advance();
      tokens_.wait_until_full();
      start_batch<typename Config::Element, kBatch, Config::kTokens>(fragments + kBatch,
                                                                     shared_.tokens[tokens_.stage()], sums);
      wait_for_batches<1>(sums);
      first.release();
    }
  }

  typename Config::Shared& shared_;
  typename Config::WeightCursor weights_;
  typename Config::TokenCursor tokens_;
  Decoder decoder_;
};

}  // namespace fourge::gpu::sm90
