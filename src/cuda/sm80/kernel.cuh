// The mma.sync product, exact in 16 bits. Weights are the instruction's 16 rows, tokens its 8 columns.
//
// For few tokens a block takes a few rows and its warps split K, so that even a narrow layer fills
// the chip with no exchange between blocks. In the general form the warps take different rows.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "cuda/dispatch.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/sm80/loaders.cuh"
#include "cuda/sm80/product.hpp"

namespace fourge::gpu::sm80 {

struct Parameters {
  Product product;
  int row_tiles, token_tiles;
  int prefetch_steps;
};

template <int Index, class WeightFormat, class OperandElement>
struct Config {
  using Format = WeightFormat;
  using Element = OperandElement;
  using Mma = std::conditional_t<std::is_same_v<Element, Bf16Element>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                 cute::SM80_16x8x16_F32F16F16F32_TN>;

  static constexpr bool kSplitsK = kConfigs[Index].family == Family::kFew;
  static constexpr int kTokens = kConfigs[Index].tokens;
  static constexpr int kRows = kConfigs[Index].rows;
  static constexpr int kRowWarps = kSplitsK ? 1 : kGeneralWarps;
  static constexpr int kRowGroups = kRows / kRowWarps / 16;  // of a warp
  static constexpr int kTokenGroups = ceil_div(kTokens, 8);
  static constexpr int kTeamBytes = team_bytes(kConfigs[Index]);
  static constexpr int kRegisters = !kSplitsK ? 232 : kRows == 16 ? 80 : 128;

  // A team's sums, by token and row of the tile. They replace its stages of tokens.
  static FOURGE_DEVICE int sum_slot(int token, int row) {
    return token * kRows + (row ^ (token / 2 * 8 % smaller(kRows, 32)));
  }
  static_assert(kTokens * kRows * sizeof(float) <= kTeamBytes);
};

struct Origin {
  int batch, group, token;
};

template <class Config>
class WarpProduct {
  using Element = typename Config::Element;
  using Window = ScaleWindow<typename Config::Format, Element>;
  static constexpr int kGroups = Config::kRowGroups;

 public:
  using Table = ScaleTable<typename Config::Format, Element>;

  FOURGE_DEVICE WarpProduct(const Product& product, Origin tile, Steps steps, const Table& table,
                            float* team_memory)
      : product_(product),
        weights_(product.w, tile.batch, tile.group + own_group(), steps),
        tokens_(product.x, tile.batch, tile.token, steps, team_memory),
        team_memory_(team_memory),
        count_(
            ceil_div(ceil_div(static_cast<uint32_t>(product.w.columns), kStep) - steps.first, steps.stride)) {
    for_each_row([&](int group, int half) { windows_[group][half] = Window(table); });
    pin(count_);
  }

  FOURGE_DEVICE void start() {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) fetch(stage);
  }

  FOURGE_DEVICE void run() {
    for (int left = count_; left > 0; left -= kStages) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        if (stage >= left) break;
        tokens_.template wait<kStages - 1>();
        multiply(stage);
        tokens_.synchronize();
        fetch(stage);
      }
    }
    tokens_.template wait<0>();
  }

  FOURGE_DEVICE void leave_sums() const {
    for_each_row([&](int group, int half) {
      const float factor = windows_[group][half].restore(1);
      const int row = (own_group() + group) * 16 + half * 8 + quad_index();
#pragma unroll
      for (int i = 0; i < 2 * Config::kTokenGroups; ++i) {
        const int token = i / 2 * 8 + 2 * lane_in_quad() + i % 2;
        if (token < Config::kTokens)
          team_memory_[Config::sum_slot(token, row)] = sums_[group][i / 2 * 4 + 2 * half + i % 2] * factor;
      }
    });
  }

 private:
  static FOURGE_DEVICE int own_group() { return threadIdx.x / kWarp % Config::kRowWarps * kGroups; }

  template <class Body>
  static FOURGE_DEVICE void for_each_row(const Body& body) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) body(i / 2, i % 2);
  }

  FOURGE_DEVICE void fetch(int stage) {
    weights_.fetch(chunks_[stage]);
    tokens_.fetch(product_.x, stage);
  }

  FOURGE_DEVICE void multiply(int stage) {
    uint32_t scales[kGroups][2][1];
    for_each_row([&](int group, int half) {
      scales[group][half][0] = weights_.scales_of(chunks_[stage][group], half);
    });
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (Window::Policy::kMoves && __any_sync(kAllLanes, misses_any(windows_[group], scales[group]))) {
        move_windows(windows_[group], scales[group], sums_[group]);
      }
    }
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t pairs[kGroups][2][4];
      for_each_row([&](int group, int half) {
        const uint32_t codes = word_of(chunks_[stage][group].codes[half], word);
        Element::expand_word(codes, windows_[group][half].entry(scales[group][half][0], word / 2),
                             pairs[group][half]);
      });
#pragma unroll
      for (int eight = 0; eight < Config::kTokenGroups; ++eight)
        multiply_word(pairs, tokens_.read(stage, eight, word), eight);
    }
  }

  // The weights come as pairs (i, i + 4), so the tokens' values are paired to match.
  FOURGE_DEVICE void multiply_word(const uint32_t (&pairs)[kGroups][2][4], uint4 values, int eight) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t low = word_of(values, i / 2);
      const uint32_t high = word_of(values, i / 2 + 2);
      const uint32_t even = permute_bytes(low, high, 0x5410);
      const uint32_t odd = permute_bytes(low, high, 0x7632);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const auto& w = pairs[group];
        float* s = sums_[group] + 4 * eight;
        Config::Mma::fma(s[0], s[1], s[2], s[3], w[0][i], w[1][i], w[0][i + 1], w[1][i + 1], even, odd, s[0],
                         s[1], s[2], s[3]);
      }
    }
  }

  const Product& product_;
  WeightLoader<typename Config::Format, kGroups, !Config::kSplitsK> weights_;
  TokenLoader<Config::kTokens, Config::kRowWarps * kWarp> tokens_;
  float* team_memory_;
  uint32_t count_;  // of steps
  Window windows_[kGroups][2];
  WeightChunk chunks_[kStages][kGroups] = {};
  float sums_[kGroups][4 * Config::kTokenGroups] = {};
};

// The start of a block's rows, and its share of their band's scales.
template <int Rows>
FOURGE_DEVICE void prefetch_weights(const fourge_tensor& w, int batch, int first_group, int steps) {
  const int columns = min(steps * kStep, static_cast<int>(w.columns));
  for (int i = threadIdx.x; i < Rows; i += blockDim.x) {
    const int row = row_in_group(first_group + i / 16, i % 8, i / 8 % 2);
    if (row < w.rows) prefetch_to_l2(row_codes(w, batch, row), columns / 2);
  }
  if (threadIdx.x == blockDim.x - 1) {
    const int group_bytes = ceil_div(block_at(w, columns), ScaleTile::kBlocks) * (ScaleTile::kBytes / 8);
    prefetch_to_l2(row_scales(w, batch, first_group / 8 * 128) + int64_t{first_group % 8} * group_bytes,
                   Rows / 16 * group_bytes);
  }
}

// A thread finishes one row of the tile for some of its tokens, adding the teams' sums in order.
template <class Config>
FOURGE_DEVICE void store_row(const Product& product, Origin tile, int row, int teams, RowAffine& affine,
                             const float* sums) {
  const int rows_per_token = product.split_tokens ? 2 : 1;
  const int end = min(Config::kTokens, static_cast<int>(product.x.rows) - tile.token);
#pragma unroll 1
  for (int token = threadIdx.x / Config::kRows * rows_per_token; token < end;
       token += blockDim.x / Config::kRows * rows_per_token) {
    float value[1] = {};
#pragma unroll 1
    for (int part = 0; part < rows_per_token; ++part) {
      const float* sum = sums + Config::sum_slot(token + part, threadIdx.x % Config::kRows);
#pragma unroll 4
      for (int team = 0; team < teams; ++team) value[0] += sum[team * (Config::kTeamBytes / 4)];
    }
    value[0] *= global_scale(product.x, tile.batch, tile.token + token);
    value[0] = fmaf(value[0], affine.scale() * product.alpha, affine.bias(product.bias.type));
    activate<AccurateSigmoid>(product.activation, value);
    store_element(product.out, tile.batch, (tile.token + token) >> (rows_per_token - 1), row, value[0]);
  }
}

template <class Config>
__global__ void __maxnreg__(Config::kRegisters)
    product_kernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(16) float memory[];
  __shared__ typename WarpProduct<Config>::Table table;
  const Product& product = parameters.product;
  const uint32_t column_of_tiles = blockIdx.x / parameters.row_tiles;
  const Origin tile{static_cast<int>(column_of_tiles / parameters.token_tiles),
                    static_cast<int>(blockIdx.x % parameters.row_tiles * (Config::kRows / 16)),
                    static_cast<int>(column_of_tiles % parameters.token_tiles * Config::kTokens)};
  const Steps steps{Config::kSplitsK ? warp_index() : 0,
                    Config::kSplitsK ? static_cast<int>(blockDim.x / kWarp) : 1};

  if (parameters.prefetch_steps > 0)
    prefetch_weights<Config::kRows>(product.w, tile.batch, tile.group, parameters.prefetch_steps);
  table.fill();
  WarpProduct<Config> warp(product, tile, steps, table, memory + steps.first * (Config::kTeamBytes / 4));
  __syncthreads();
  wait_for_earlier_kernels();
  let_next_kernel_start();

  warp.start();
  const int row =
      row_in_group(tile.group + threadIdx.x % Config::kRows / 16, threadIdx.x % 8, threadIdx.x / 8 % 2);
  RowAffine affine(product, tile.batch, row);
  warp.run();
  warp.leave_sums();
  __syncthreads();
  if (row < product.w.rows) store_row<Config>(product, tile, row, steps.stride, affine, memory);
}

template <fourge_type Operand>
void launch_product(const Queue& queue, const Plan& plan, const Product& product) {
  with_config_and_format<false>(plan.config, product.w.type, [&]<int Index, class Format>() {
    using Kernel = Config<Index, Format, ElementOf<Operand>>;
    const int row_tiles = round_up(product.w.rows, ScaleTile::kRows) / Kernel::kRows;
    const int token_tiles = ceil_div(product.x.rows, Kernel::kTokens);
    const Launch shape{dim3(row_tiles * token_tiles * product.w.batches),
                       plan.splits * Kernel::kRowWarps * kWarp, plan.splits * Kernel::kTeamBytes};
    queue.launch(product_kernel<Kernel>, shape, {product, row_tiles, token_tiles, plan.prefetch_steps});
  });
}

}  // namespace fourge::gpu::sm80
