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
  int* pairs;        // by place; -1 past the last
  int* tokens;       // by place
  TokenTile* tiles;  // the widest first, then at least one that is empty
  int most_tiles;
  int tile_tokens;  // at most
  int granule;      // a tile costs as much as the next multiple of this
};

// `x` and the output are single matrices, with a row for each token, pair or place.
struct GroupedProduct : Product {
  Groups groups;
  const int* input_rows;   // by place, or null if that is the row
  const int* output_rows;  // likewise
  fourge_routing routing;
  bool weighs;         // the routing weights multiply the rows of x
  bool pairs_output;   // in the order that PairedOrder gives
  bool follows_first;  // the kernel ahead is the first product or later, and writes nothing but x
};

// The order of 16-bit columns that is cheapest to expand weights for. Within each 32, lane t of a quad
// takes the word of columns 8t to 8t + 7, so chunk c of eight values holds the columns 4q + c.
struct PairedOrder {
  static constexpr int kColumns = 32;
};

FOURGE_INLINE int row_at(const int* rows, int place) { return rows == nullptr ? place : rows[place]; }

// What multiplies the sums of a place.
FOURGE_INLINE float token_factor(const GroupedProduct& product, int place) {
  const float scale = global_scale(product.x, 0, row_at(product.input_rows, place));
  return product.weighs ? scale * routing_weight(product.routing, product.groups.pairs[place]) : scale;
}

}  // namespace fourge::gpu
