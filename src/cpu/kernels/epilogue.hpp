// Turns a tile's sums into results: alpha, bias, activation, and the output's type and strides.
#pragma once

#include "cpu/kernels/product.hpp"
#include "format/activation.hpp"

namespace fourge::cpu::FOURGE_ISA {

inline void store_tile(const fourge_linear_args& args, const Tile& tile, TileSums& sums) {
  alignas(64) std::array<float, Tile::kRows> bias{};
  if (args.bias.type != FOURGE_NONE) {
    for (int i = 0; i < tile.rows; ++i) bias[i] = load_bias(args.bias, tile.batch, tile.first_row + i);
  }
  const float alpha = args.alpha;
  with_activation(args.activation, [&](auto activation) {
    for (int token = 0; token < tile.tokens; ++token) {
#pragma GCC unroll 1
      for (int i = 0; i < Tile::kRows; ++i) sums[token][i] = activation(alpha * sums[token][i] + bias[i]);
    }
  });
  for (int token = 0; token < tile.tokens; ++token) {
    write_span(sums[token].data(), args.out.tensor,
               {tile.batch, tile.first_token + token, tile.first_row, tile.rows});
  }
}

}  // namespace fourge::cpu::FOURGE_ISA
