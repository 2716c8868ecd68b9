// The two warps that feed the rings. The copy engine fills what lies outside a tensor with zeros.
#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/sm90/config.cuh"

namespace fourge::gpu::sm90 {

FOURGE_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// The copies that fill a tile's stages of weights: one box of rows, or one for each half of a gate.
template <class Config>
class WeightCopies {
  using Stage = typename Config::Decoder::Stage;
  static constexpr int kLines = std::extent_v<decltype(Stage::lines)>;

 public:
  FOURGE_DEVICE WeightCopies(const Parameters& parameters, Tile tile)
      : parameters_(parameters), batch_(tile.batch) {
    const Product& product = parameters.product;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows_[half] = weight_row(product, origin_of<Config>(tile).row, half * kHalfRows);
      // A cluster's second block may lie wholly past the last row; it takes any scales.
      const int band = rows_[half] < product.w.rows ? rows_[half] / ScaleTile::kRows * ScaleTile::kRows : 0;
      if (!Config::kDense) scales_[half] = row_scales(product.w, batch_, band);
    }
  }

  FOURGE_DEVICE void prefetch(int step) const {
    for_each_box([&](int box) {
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&parameters_.w),
                     "r"((step * kLines + line) * kLineBytes), "r"(rows_[box]), "r"(batch_));
      }
      if (!Config::kDense) prefetch_to_l2(step_scales(box, step), scale_bytes(step));
    });
  }

  FOURGE_DEVICE void load(int step, typename Config::Shared& shared,
                          typename Config::WeightCursor& cursor) const {
    Stage& stage = shared.weights[cursor.stage()];
    const int bytes = Config::kDense ? 0 : scale_bytes(step);
    cursor.wait_until_empty();
    shared.band_rows[cursor.stage()] = {{static_cast<uint8_t>(rows_[0] % ScaleTile::kRows),
                                         static_cast<uint8_t>(rows_[1] % ScaleTile::kRows)}};
    uint64_t* barrier =
        cursor.expect(sizeof(stage.lines) + (has_halves(parameters_.product) ? 2 : 1) * bytes);
    for_each_box([&](int box) {
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global,
                                  stage.lines[line] + box * kHalfRows * kLineBytes, &parameters_.w,
                                  {(step * kLines + line) * kLineBytes, rows_[box], batch_}, barrier);
      }
      if constexpr (!Config::kDense)
        ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, stage.scales[box], step_scales(box, step),
                           bytes, barrier);
    });
  }

 private:
  template <class Body>
  FOURGE_DEVICE void for_each_box(const Body& body) const {
    body(0);
    if (has_halves(parameters_.product)) body(1);
  }

  // A band's scale tiles for one step are adjacent in memory.
  [[nodiscard]] FOURGE_DEVICE int tiles_per_step() const {
    return block_at(parameters_.product.w, kPackedStep) / ScaleTile::kBlocks;
  }

  [[nodiscard]] FOURGE_DEVICE const uint8_t* step_scales(int box, int step) const {
    return scales_[box] + int64_t{step * tiles_per_step()} * ScaleTile::kBytes;
  }

  [[nodiscard]] FOURGE_DEVICE int scale_bytes(int step) const {
    return min(tiles_per_step(),
               static_cast<int>(scale_tiles_per_row(parameters_.product.w)) - step * tiles_per_step()) *
           ScaleTile::kBytes;
  }

  const Parameters& parameters_;
  int batch_;
  int rows_[2];
  const uint8_t* scales_[2];
};

// The start of the block's first tile.
template <class Config>
FOURGE_DEVICE void prefetch_weights(const Parameters& parameters) {
  Work work;
  if (parameters.prefetch_steps == 0 || !own_work<Config>(parameters).next(work)) return;
  const WeightCopies<Config> copies(parameters, work.tile);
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
    const WeightCopies<Config> copies(parameters, work.tile);
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, cursor.advance())
      copies.load(step, shared, cursor);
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
    for (int i = 0; i < kRows / kWarp; ++i)
      rows_[i] = RowAffine(product, at.batch, weight_row(product, at.row, own(i)));
  }

  FOURGE_DEVICE void write(const Product& product, const Work& work, Origin at, TileNotes<Tokens>& notes) {
#pragma unroll
    for (int i = 0; i < kTokensPerLane; ++i) {
      if (own(i) < Tokens) notes.token_scales[own(i)] = token_scales_[i];
    }
#pragma unroll
    for (int i = 0; i < kRows / kWarp; ++i) {
      notes.row_scales[own(i)] = rows_[i].scale();
      notes.biases[own(i)] = rows_[i].bias(product.bias.type);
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
    NoteTaker<Config::kTokens> taker(parameters.product, at);
    if (lane_index() == 0)
      load_slices<Config>(parameters, shared, tokens, at, work.first_step + 1, work.end_step);
    __syncwarp();
    notes.wait_until_empty();
    taker.write(parameters.product, work, at, shared.notes);
    notes.mark_full();
  }
}

}  // namespace fourge::gpu::sm90
