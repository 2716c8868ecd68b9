// How weights reach their stages. The copy engine fills what lies outside a tensor with zeros.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/sm90/config.cuh"

namespace fourge::gpu::sm90 {

FOURGE_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Weights that are read once should not push instructions and activations out of L2.
inline uint64_t weight_hint(bool read_once) {
  using Hint = cute::TMA::CacheHintSm90;
  return static_cast<uint64_t>(read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
}

// A producer's position in the ring of weights. It keeps only a few stages under way: more would queue up
// between the SMs and L2, where some SMs get a smaller share and fall behind for good.
template <class Config>
class WeightFiller : public Config::WeightCursor {
 public:
  FOURGE_DEVICE explicit WeightFiller(typename Config::Shared& shared)
      : Config::WeightCursor(shared.weight_barriers), oldest_(shared.weight_barriers) {}

  FOURGE_DEVICE void wait_for_room() {
    if (room_ > 0) {
      --room_;
    } else {
      oldest_.wait_until_full();
      oldest_.advance();
    }
    this->wait_until_empty();
  }

 private:
  typename Config::WeightCursor oldest_;
  int room_ = smaller(3, Config::kWeightStages);
};

// The copies that fill a tile's stages of weights: one box of rows, or one for each half of a gate.
template <class Config>
class WeightCopies {
  using Stage = typename Config::Decoder::Stage;
  static constexpr int kLines = std::extent_v<decltype(Stage::lines)>;

 public:
  FOURGE_DEVICE WeightCopies(const Product& product, const CUtensorMap& map, Origin at)
      : product_(product), map_(map), batch_(at.batch) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows_[half] = weight_row(product, at.row, half * kHalfRows);
      // A cluster's second block may lie wholly past the last row; it takes any scales.
      const int band = rows_[half] < product.w.rows ? rows_[half] / ScaleTile::kRows * ScaleTile::kRows : 0;
      if (!Config::kDense) scales_[half] = row_scales(product.w, batch_, band);
    }
  }

  FOURGE_DEVICE void prefetch(int step) const {
    for_each_box([&](int box) {
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map_),
                     "r"((step * kLines + line) * kLineBytes), "r"(rows_[box]), "r"(batch_));
      }
      if (!Config::kDense) prefetch_to_l2(step_scales(box, step), scale_bytes(step));
    });
  }

  FOURGE_DEVICE void load(int step, int tokens, uint64_t hint, typename Config::Shared& shared,
                          WeightFiller<Config>& cursor) const {
    Stage& stage = shared.weights[cursor.stage()];
    const int bytes = Config::kDense ? 0 : scale_bytes(step);
    cursor.wait_for_room();
    shared.labels[cursor.stage()] = {{static_cast<uint8_t>(rows_[0] % ScaleTile::kRows),
                                      static_cast<uint8_t>(rows_[1] % ScaleTile::kRows)},
                                     static_cast<uint16_t>(tokens)};
    uint64_t* barrier = cursor.expect(sizeof(stage.lines) + (has_halves(product_) ? 2 : 1) * bytes);
    for_each_box([&](int box) {
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        cute::SM90_TMA_LOAD_3D::copy(&map_, barrier, hint, stage.lines[line] + box * kHalfRows * kLineBytes,
                                     (step * kLines + line) * kLineBytes, rows_[box], batch_);
      }
      if constexpr (!Config::kDense) {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], "
            "%2, [%3], %4;" ::"r"(shared_address(stage.scales[box])),
            "l"(step_scales(box, step)), "r"(bytes), "r"(shared_address(barrier)), "l"(hint)
            : "memory");
      }
    });
  }

 private:
  template <class Body>
  FOURGE_DEVICE void for_each_box(const Body& body) const {
    body(0);
    if (has_halves(product_)) body(1);
  }

  // A band's scale tiles for one step are adjacent in memory.
  [[nodiscard]] FOURGE_DEVICE int tiles_per_step() const {
    return block_at(product_.w, kPackedStep) / ScaleTile::kBlocks;
  }

  [[nodiscard]] FOURGE_DEVICE const uint8_t* step_scales(int box, int step) const {
    return scales_[box] + int64_t{step * tiles_per_step()} * ScaleTile::kBytes;
  }

  [[nodiscard]] FOURGE_DEVICE int scale_bytes(int step) const {
    return min(tiles_per_step(),
               static_cast<int>(scale_tiles_per_row(product_.w)) - step * tiles_per_step()) *
           ScaleTile::kBytes;
  }

  const Product& product_;
  const CUtensorMap& map_;
  int batch_;
  int rows_[2];
  const uint8_t* scales_[2];
};

}  // namespace fourge::gpu::sm90
