// The two warps that feed the rings. The copy engine fills what lies outside a tensor with zeros.
#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/sm90/config.cuh"

namespace fourge::gpu::sm90 {

// The scale tiles of 128 rows in one step, which are adjacent in memory.
struct StepScales {
  const uint8_t* address;
  int bytes;

  FOURGE_DEVICE StepScales(const fourge_tensor& w, int batch, int row, int step) {
    const int first = block_at(w, step * kStep) / ScaleTile::kBlocks;
    const int tiles =
        min(block_at(w, kStep) / ScaleTile::kBlocks, static_cast<int>(scale_tiles_per_row(w)) - first);
    // A cluster's second block may lie wholly past the last row; it takes any scales.
    address = row_scales(w, batch, row < w.rows ? row : 0) + int64_t{first} * ScaleTile::kBytes;
    bytes = tiles * ScaleTile::kBytes;
  }
};

template <class Config>
FOURGE_DEVICE void prefetch_weights(const Parameters& parameters) {
  int budget = parameters.prefetch_steps;
  WorkQueue queue = own_work<Config>(parameters);
  for (Work work; budget > 0 && queue.next(work);) {
    const Origin at = origin_of<Config>(work.tile);
    for (int step = work.first_step; step < work.end_step && budget > 0; ++step, --budget) {
      asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&parameters.w),
                   "r"(step * kLineBytes), "r"(at.row), "r"(at.batch));
      const StepScales scales(parameters.product.w, at.batch, at.row, step);
      prefetch_to_l2(scales.address, scales.bytes);
    }
  }
}

// Producers find their first work before they wait for the kernel ahead, when the time is free.
template <class Config>
FOURGE_DEVICE void load_weights(const Parameters& parameters, typename Config::Shared& shared) {
  typename Config::WeightCursor cursor(shared.weight_barriers);
  WorkQueue queue = own_work<Config>(parameters);
  Work work;
  bool more = queue.next(work);
  wait_for_earlier_kernels();
  for (; more; more = queue.next(work)) {
    const Origin at = origin_of<Config>(work.tile);
    for (int step = work.first_step; step < work.end_step; ++step, cursor.advance()) {
      WeightStage& stage = shared.weights[cursor.stage()];
      const StepScales scales(parameters.product.w, at.batch, at.row, step);
      uint64_t* barrier = cursor.acquire(sizeof(stage.codes) + scales.bytes);
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, stage.codes, &parameters.w,
                                {step * kLineBytes, at.row, at.batch}, barrier);
      ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, stage.scales, scales.address, scales.bytes,
                         barrier);
    }
  }
}

// A tile's notes, in a warp's registers while their loads are under way.
template <int Tokens>
class NoteTaker {
 public:
  FOURGE_DEVICE NoteTaker(const Product& product, Origin at) {
#pragma unroll
    for (int i = 0; i < kTokensPerLane; ++i) {
      token_scales_[i] =
          global_scale(product.x, at.batch, min(at.token + own(i), static_cast<int>(product.x.rows) - 1));
    }
#pragma unroll
    for (int i = 0; i < kRows / kWarp; ++i) rows_[i] = RowAffine(product, at.batch, at.row + own(i));
  }

  // Of the blocks that share a tile, the one that finishes it adds the bias.
  FOURGE_DEVICE void write(const Product& product, const Work& work, Origin at, TileNotes<Tokens>& notes) {
#pragma unroll
    for (int i = 0; i < kTokensPerLane; ++i) {
      if (own(i) < Tokens) notes.token_scales[own(i)] = token_scales_[i];
    }
#pragma unroll
    for (int i = 0; i < kRows / kWarp; ++i) {
      notes.row_scales[own(i)] = rows_[i].scale();
      notes.biases[own(i)] = work.finishes ? rows_[i].bias(product.bias.type) : 0;
    }
    if (lane_index() == 0) notes.origin = at, notes.parts = work.finishes ? work.parts : kPublishes;
  }

 private:
  static constexpr int kTokensPerLane = ceil_div(Tokens, kWarp);
  static FOURGE_DEVICE int own(int i) { return i * kWarp + lane_index(); }

  float token_scales_[kTokensPerLane];
  RowAffine rows_[kRows / kWarp];
};

// Each block of a cluster loads a share of the tokens into all of them.
template <class Config>
FOURGE_DEVICE void load_slices(const Parameters& parameters, typename Config::Shared& shared,
                               typename Config::TokenCursor& cursor, Origin at, int first_step,
                               int end_step) {
  const int first = blockIdx.x % Config::kCluster * (Config::kTokens / Config::kCluster);
#pragma unroll 1
  for (int slice = first_step * Config::kSlices; slice < end_step * Config::kSlices; cursor.advance()) {
    uint64_t* barrier = cursor.acquire(sizeof(shared.tokens[0]));
#pragma unroll
    for (int i = 0; i < Config::kSlicesPerStage; ++i, ++slice) {
      uint8_t* target = shared.tokens[cursor.stage()][i] + first * kLineBytes;
      const int32_t from[3] = {slice * kLineBytes, at.token + first, at.batch};
      if constexpr (Config::kCluster == 1) {
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, target, &parameters.x, from, barrier);
      } else {
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, target, &parameters.x, from, barrier, uint16_t{(1 << Config::kCluster) - 1});
      }
    }
  }
}

template <class Config>
FOURGE_DEVICE void load_tokens_and_notes(const Parameters& parameters, typename Config::Shared& shared) {
  typename Config::TokenCursor tokens(shared.token_barriers);
  typename Config::NoteCursor notes(shared.note_barriers);
  WorkQueue queue = own_work<Config>(parameters);
  Work work;
  bool more = queue.next(work);
  wait_for_earlier_kernels();
  for (; more; more = queue.next(work), notes.advance()) {
    // The consumers wait for the first step, so it goes before the notes.
    const Origin at = origin_of<Config>(work.tile);
    if (lane_index() == 0)
      load_slices<Config>(parameters, shared, tokens, at, work.first_step, work.first_step + 1);
    __syncwarp();
    NoteTaker<Config::kTokens> taker(parameters.product, at);
    if (lane_index() == 0)
      load_slices<Config>(parameters, shared, tokens, at, work.first_step + 1, work.end_step);
    __syncwarp();
    notes.wait_until_empty();
    taker.write(parameters.product, work, at, shared.notes[notes.stage()]);
    notes.mark_full();
  }
}

}  // namespace fourge::gpu::sm90
