// Pairs grouped by expert, and a product over such groups.
#pragma once

#include "cuda/product.hpp"
#include "format/moe.hpp"

namespace fourge::gpu {

// Pairs are sorted by expert; a pair's position in that order is its place. A tile is some adjacent
// places of one expert.
struct alignas(16) TokenTile {
  int expert, first, count;
};

// What sorting leaves in the workspace.
struct Groups {
  int* places;       // by pair; negative without an expert
  int* pairs;        // by place; -1 past the last
  int* tokens;       // by place
  float* weights;    // by place
  TokenTile* tiles;  // the widest first, then at least one that is empty
  int most_tiles;
  int tile_tokens;  // at most
  int granule;      // a tile costs as much as the next multiple of this
};

// `x` and the output are single matrices. The output has a row for each place: rows scattered over many
// pages would cost far more to write than they do to gather afterwards.
struct GroupedProduct : Product {
  Groups groups;
  const int* input_rows;  // by place, or null if that is the row of x
  bool weighs;            // the routing weights multiply the rows of x
  bool pairs_output;      // in the order that PairedOrder gives
  bool follows_first;     // the kernel ahead is the first product or later, and writes nothing but x
};

// The order of 16-bit columns that is cheapest to expand weights for. Within each 32, lane t of a quad
// takes the word of columns 8t to 8t + 7, so chunk c of eight values holds the columns 4q + c.
struct PairedOrder {
  static constexpr int kColumns = 32;
};

FOURGE_INLINE int input_row(const GroupedProduct& product, int place) {
  return product.input_rows == nullptr ? place : product.input_rows[place];
}

// What multiplies the sums of a place.
FOURGE_INLINE float token_factor(const GroupedProduct& product, int place) {
  const float scale = global_scale(product.x, 0, input_row(product, place));
  return product.weighs ? scale * product.groups.weights[place] : scale;
}

}  // namespace fourge::gpu
