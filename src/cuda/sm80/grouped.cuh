// The general product over groups. There is a block for every tile that any routing could need.
#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/moe/kernels.hpp"
#include "cuda/sm80/epilogue.cuh"
#include "cuda/sm80/warp_product.cuh"

namespace fourge::gpu::sm80 {

struct GroupedParameters {
  GroupedProduct product;
  uint32_t row_tiles;
};

// Tokens past the tile's last stand for its last.
struct GatheredTokens {
  static constexpr bool kAdjacent = false;

  const GroupedProduct& product;
  TokenTile tile;

  [[nodiscard]] FOURGE_DEVICE int count() const { return tile.count << shift(); }

  [[nodiscard]] FOURGE_DEVICE RowIndex input(int token) const {
    return {0, (input_row(product, place(token)) << shift()) + (token & shift())};
  }

  [[nodiscard]] FOURGE_DEVICE float scale(int token) const { return token_factor(product, place(token)); }

  [[nodiscard]] FOURGE_DEVICE Place output(int token, int column) const { return {0, place(token), column}; }

  [[nodiscard]] FOURGE_DEVICE int shift() const { return product.split_tokens ? 1 : 0; }
  [[nodiscard]] FOURGE_DEVICE int place(int token) const {
    return tile.first + min(token >> shift(), tile.count - 1);
  }
};

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    grouped_kernel(const __grid_constant__ GroupedParameters parameters) {
  extern __shared__ __align__(16) float memory[];
  __shared__ typename Config::Table table;
  const GroupedProduct& product = parameters.product;
  table.fill(blockDim.x);
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const GatheredTokens tokens{product, product.groups.tiles[blockIdx.x / parameters.row_tiles]};
  if (tokens.tile.count == 0) return;
  const Origin tile{tokens.tile.expert,
                    static_cast<int>(blockIdx.x % parameters.row_tiles * (Config::kRows / 16)), 0};
  const Steps steps{0, 1};
  using Loader = TokenLoader<Config, GatheredTokens>;
  WarpProduct<Config, Loader> warp(product, tile, steps, table,
                                   Loader(product.x, tokens, steps, shared_address(memory)), memory);
  warp.start();
  Epilogue<Config> epilogue(product, tile);
  warp.run();
  warp.leave_sums();
  __syncthreads();
  epilogue.finish_tile(tokens, 1, memory);
}

template <fourge_type Operand>
void launch_grouped(const Queue& queue, const Projection& plan, const GroupedProduct& product) {
  with_moe_config<Family::kGeneral>(plan.config, product.w.type, [&]<class Choice, class Format>() {
    using Kernel = Config<Choice, Format, ElementOf<Operand>>;
    const uint32_t row_tiles = Kernel::row_tiles(product);
    queue.launch(grouped_kernel<Kernel>,
                 {dim3(product.groups.most_tiles * row_tiles), Kernel::kRowWarps * kWarp, Kernel::kTeamBytes},
                 {product, row_tiles});
  });
}

}  // namespace fourge::gpu::sm80
