// The dense mma.sync product.
//
// For few tokens a block takes a few rows and its warps split K, so that even a narrow layer fills
// the chip with no exchange between blocks. In the general form the warps take different rows.
#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/sm80/band.cuh"
#include "cuda/sm80/epilogue.cuh"
#include "cuda/sm80/product.hpp"
#include "cuda/sm80/warp_product.cuh"

namespace fourge::gpu::sm80 {

struct Parameters {
  Product product;
  int row_tiles, token_tiles;
  BandOutput band;
};

// The rows of x from a tile's first on.
struct AdjacentTokens {
  static constexpr bool kAdjacent = true;

  const Product& product;
  Origin tile;

  [[nodiscard]] FOURGE_DEVICE int count() const { return static_cast<int>(product.x.rows) - tile.token; }
  [[nodiscard]] FOURGE_DEVICE RowIndex input(int token) const { return {tile.batch, tile.token + token}; }

  [[nodiscard]] FOURGE_DEVICE float scale(int token) const {
    return global_scale(product.x, tile.batch, tile.token + token);
  }

  [[nodiscard]] FOURGE_DEVICE Place output(int token, int column) const {
    return {tile.batch, (tile.token + token) >> (product.split_tokens ? 1 : 0), column};
  }
};

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    product_kernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(16) float memory[];
  __shared__ typename Config::Table table;
  const Product& product = parameters.product;
  const uint32_t column_of_tiles = blockIdx.x / parameters.row_tiles;
  const Origin tile{static_cast<int>(column_of_tiles / parameters.token_tiles),
                    static_cast<int>(blockIdx.x % parameters.row_tiles * (Config::kRows / 16)),
                    static_cast<int>(column_of_tiles % parameters.token_tiles * Config::kTokens)};
  const Steps steps{Config::kSplitsK ? warp_index() : 0,
                    Config::kSplitsK ? static_cast<int>(blockDim.x / kWarp) : 1};

  table.fill(blockDim.x);
  float* team_memory = memory + steps.first * (Config::kTeamBytes / 4);
  const AdjacentTokens tokens{product, tile};
  using Loader = TokenLoader<Config, AdjacentTokens>;
  WarpProduct<Config, Loader> warp(product, tile, steps, table,
                                   Loader(product.x, tokens, steps, shared_address(team_memory)),
                                   team_memory);
  warp.weights().touch_first_step(true);
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();

  warp.start();
  Epilogue<Config> epilogue(product, tile);
  warp.run();
  warp.leave_sums();
  __syncthreads();
  epilogue.finish_tile(tokens, steps.stride, memory);
  if (Config::kSplitsK && parameters.band.out.tensor.type != FOURGE_NONE) {
    const int blocks = kBandColumns * (product.gate.enabled != 0 ? 2 : 1) / Config::kRows;
    const Place first = tokens.output(0, tile.group / (Config::kRows / 16) / blocks * kBandColumns);
    quantize_band(parameters.band, product.out.tensor, first,
                  Config::kTokens / (product.split_tokens ? 2 : 1), blocks);
  }
}

template <fourge_type Operand>
void launch_product(const Queue& queue, const Plan& plan, Product product, char* workspace) {
  BandOutput band{};
  if (plan.quantizes_by_band) {
    const fourge_tensor& out = product.out.tensor;
    band = {product.out, {reinterpret_cast<uint64_t*>(workspace + plan.workspace.flags), fresh_flag()}};
    product.out.tensor =
        fourge_matrix(band.out.rounding, out.rows, out.columns, workspace + plan.workspace.result);
    product.out.tensor.batches = band.out.tensor.batches;
  }
  with_dense_config<Family::kFew, Family::kGeneral>(
      plan.config, product.w.type, [&]<class Choice, class Format>() {
        using Kernel = Config<Choice, Format, ElementOf<Operand>>;
        const int row_tiles = Kernel::row_tiles(product);
        const int token_tiles = ceil_div(product.x.rows, Kernel::kTokens);
        const int blocks = static_cast<int>(product.w.batches) * row_tiles * token_tiles;
        const int shared_bytes =
            larger(plan.splits * Kernel::kTeamBytes,
                   plan.least_shared_bytes - static_cast<int>(sizeof(typename Kernel::Table)));
        const Launch shape{dim3(blocks), plan.splits * Kernel::kRowWarps * kWarp, shared_bytes};
        queue.launch(product_kernel<Kernel>, shape, {product, row_tiles, token_tiles, band});
      });
}

}  // namespace fourge::gpu::sm80
