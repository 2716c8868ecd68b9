// A consumer warpgroup's loop over K.
//
// A warp issues in order, shares its scheduler with only one other, and stalls at a wgmma until the
// tensor core has taken the one before. So the work is spread between the wgmmas: weights are
// expanded a batch ahead of their use, and shared memory is read a chunk ahead of that.
#pragma once

#include "cuda/sm90/decoders.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fourge::gpu::sm90 {

template <class Config>
class MainLoop {
  using Element = typename Config::Element;
  using Sums = typename Config::Sums;
  using Decode = Decoder<typename Config::Format, Element>;
  static constexpr int kInstructions = 4 * Config::kSlices;  // in a step
  static constexpr int kPerChunk = Decode::kInstructionsPerChunk;
  static constexpr int kPerTokenStage = 4 * Config::kSlicesPerStage;
  static constexpr int kBatch = Config::kBatch;
  static constexpr int kRunning = Config::kRunning;

 public:
  using Window = ScaleWindow<typename Config::Format, Element>;

  FOURGE_DEVICE MainLoop(const fourge_tensor& w, typename Config::Shared& shared)
      : w_(w), shared_(shared), weights_(shared.weight_barriers), tokens_(shared.token_barriers), decoder_(w) {}

  // The sums can be rescaled only while no wgmma runs, so a scale outside its window ends the inner loop.
  FOURGE_DEVICE void multiply(int first_step, int end_step, Window (&windows)[2], Sums& sums) {
    int step = first_step;
    open_stage(step, true);
    do {
      if constexpr (Window::Policy::kMoves) move_windows(windows, scales_, sums, step > first_step);
      chunk_ = decoder_.read(stage_, scales_, windows, 0);
      pin(sums);
      running_ = false;
      bool stop;
      do {
        ++step;
        stop = multiply_step(step, step < end_step, windows, sums);
      } while (!stop);
      wait_for_batches<0>(sums);
      tokens_.release_previous();
    } while (Window::Policy::kMoves && step < end_step);
  }

 private:
  // Past the last step this reads the old stage again, which is harmless and spares a branch.
  FOURGE_DEVICE void open_stage(int step, bool exists) {
    weights_.wait_until_full(exists);
    stage_ = shared_address(&shared_.weights[weights_.stage()]);
    weights_.advance(exists);
    decoder_.scales(w_, stage_, step, scales_);
  }

  // Returns whether the loop must stop before `next_step`.
  FOURGE_DEVICE bool multiply_step(int next_step, bool next_exists, const Window (&windows)[2], Sums& sums) {
    bool stop = !next_exists;
    typename Decode::Chunk current;
    Fragment fragments[kBatch];
    uint32_t tokens;
#pragma unroll
    for (int i = 0; i < kInstructions; ++i) {
      if (i % kPerChunk == 0) {
        current = chunk_;
        if (i + kPerChunk < kInstructions) {
          chunk_ = decoder_.read(stage_, scales_, windows, i / kPerChunk + 1);
        } else {
          weights_.release_previous();
          open_stage(next_step, next_exists);
        }
      }
      if (i == kInstructions - kPerChunk / 2) {
        chunk_ = decoder_.read(stage_, scales_, windows, 0);
        if (Window::Policy::kMoves) stop |= any_in_warpgroup(misses_any(windows, scales_));
      }
      if (i % kPerTokenStage == 0) tokens = describe_tokens(shared_.tokens[tokens_.stage()]);
      Decode::expand(current, i % kPerChunk, fragments[i % kBatch]);
      if ((i + 1) % kBatch != 0) continue;

      const int first = (i + 1 - kBatch) % kPerTokenStage;
      if (first == 0) tokens_.wait_until_full();
      start_batch<Element>(fragments, tokens, first, sums);
      wait_for_batches<kRunning>(sums);
      if (first == (kRunning - 1) * kBatch) tokens_.release_previous(running_ || i >= kPerTokenStage);
      if ((i + 1) % kPerTokenStage == 0) tokens_.advance();
    }
    running_ = true;
    return stop;
  }

  const fourge_tensor& w_;
  typename Config::Shared& shared_;
  typename Config::WeightCursor weights_;
  typename Config::TokenCursor tokens_;
  Decode decoder_;
  uint32_t stage_;
  typename Decode::Scales scales_;
  typename Decode::Chunk chunk_;
  bool running_;  // the step before this one may still be in the tensor core
};

}  // namespace fourge::gpu::sm90
