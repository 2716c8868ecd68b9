// The two warps that feed the dense kernel's rings.
#pragma once

#include "cuda/sm90/notes.cuh"
#include "cuda/sm90/weight_copies.cuh"

namespace fourge::gpu::sm90 {

// The start of the block's first tile.
template <class Config>
FOURGE_DEVICE void prefetch_weights(const Parameters& parameters) {
  Work work;
  if (parameters.prefetch_steps == 0 || !own_work<Config>(parameters).next(work)) return;
  const WeightCopies<Config> copies(parameters.product, parameters.w, origin_of<Config>(work.tile));
#pragma unroll 1
  for (int step = work.first_step; step < min(work.end_step, work.first_step + parameters.prefetch_steps);
       ++step)
    copies.prefetch(step);
}

// Producers find their first work before they wait for the kernel ahead, when the time is free.
template <class Config>
FOURGE_DEVICE void load_weights(const Parameters& parameters, typename Config::Shared& shared) {
  typename Config::WeightCursor cursor(shared.weight_barriers);
  WorkQueue queue = own_work<Config>(parameters);
  for (Work work; queue.next(work);) {
    const WeightCopies<Config> copies(parameters.product, parameters.w, origin_of<Config>(work.tile));
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, cursor.advance())
      copies.load(step, shared, cursor);
  }
}

// Each block of a cluster loads a share of the tokens into all of them.
template <class Config>
FOURGE_DEVICE void load_slices(const Parameters& parameters, typename Config::Shared& shared,
                               typename Config::TokenCursor& cursor, Origin at, int first_step,
                               int end_step) {
  const int first = blockIdx.x % Config::kCluster * (Config::kTokens / Config::kCluster);
#pragma unroll 1
  for (int slice = first_step * Config::kSlices; slice < end_step * Config::kSlices; cursor.advance()) {
    cursor.wait_until_empty();
    uint64_t* barrier = cursor.expect(sizeof(shared.tokens[0]));
#pragma unroll
    for (int i = 0; i < Config::kSlicesPerStage; ++i, ++slice) {
      uint8_t* target = shared.tokens[cursor.stage()][i] + first * kLineBytes;
      const int32_t from[3] = {slice * kLineBytes, at.token + first, at.batch};
      if constexpr (Config::kCluster == 1) {
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, target, &parameters.x, from,
                                  barrier);
      } else {
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, target, &parameters.x, from, barrier,
                                  uint16_t{(1 << Config::kCluster) - 1});
      }
    }
  }
}

template <class Config>
FOURGE_DEVICE void load_tokens_and_notes(const Parameters& parameters, typename Config::Shared& shared) {
  typename Config::TokenCursor tokens(shared.token_barriers);
  typename Config::NoteCursor notes(shared.note_barriers);
  WorkQueue queue = own_work<Config>(parameters);
  for (Work work; queue.next(work); notes.advance()) {
    const Origin at = origin_of<Config>(work.tile);
    wait_for_earlier_kernels();
    // The consumers wait for the first step, so it goes before the notes.
    if (lane_index() == 0)
      load_slices<Config>(parameters, shared, tokens, at, work.first_step, work.first_step + 1);
    __syncwarp();
    const Product& product = parameters.product;
    const int end = min(at.token + Config::kTokens, static_cast<int>(product.x.rows));
    NoteTaker<Config> taker(product, at, end, [&](int token) { return TokenNote{global_scale(product.x, at.batch, token)}; });
    if (lane_index() == 0)
      load_slices<Config>(parameters, shared, tokens, at, work.first_step + 1, work.end_step);
    __syncwarp();
    notes.wait_until_empty();
    taker.write(product, work.finishes ? work.parts : kPublishes, shared.notes[0]);
    notes.mark_full();
  }
}

}  // namespace fourge::gpu::sm90
