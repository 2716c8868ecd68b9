// Cuts a dense product into tiles, each of which one thread sums over all of K. So the number of
// threads never changes a result.
#pragma once

#include "format/tensor.hpp"

namespace fourge::cpu::FOURGE_ISA {

// Adjacent tokens times adjacent weight rows.
struct Tile {
  static constexpr int kRows = 32;
  static constexpr int kMaxTokens = 144;

  int64_t batch, first_token, first_row;
  int tokens, rows;
};

// Successive tiles go down the weights with the same tokens, which stay in the cache.
class DenseSchedule {
 public:
  // Tiles start at multiples of `token_group`, which divides Tile::kMaxTokens.
  DenseSchedule(const fourge_tensor& out, int token_group)
      : out_(out),
        tile_tokens_(round_up(ceil_div(out.rows, ceil_div(out.rows, Tile::kMaxTokens)), token_group)),
        token_tiles_(ceil_div(out.rows, tile_tokens_)),
        row_tiles_(ceil_div(out.columns, Tile::kRows)) {}

  [[nodiscard]] int64_t count() const { return out_.batches * token_tiles_ * row_tiles_; }

  [[nodiscard]] Tile operator[](int64_t index) const {
    const int64_t first_row = index % row_tiles_ * Tile::kRows;
    const int64_t first_token = index / row_tiles_ % token_tiles_ * tile_tokens_;
    return {index / row_tiles_ / token_tiles_, first_token, first_row,
            static_cast<int>(smaller(out_.rows - first_token, tile_tokens_)),
            static_cast<int>(smaller<int64_t>(out_.columns - first_row, Tile::kRows))};
  }

 private:
  const fourge_tensor& out_;
  int64_t tile_tokens_;
  int64_t token_tiles_;
  int64_t row_tiles_;
};

}  // namespace fourge::cpu::FOURGE_ISA
