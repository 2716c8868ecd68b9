// Sums one tile of a product over K.
#pragma once

#include <type_traits>

#include "cpu/kernels/schedule.hpp"
#include "cpu/kernels/tokens.hpp"

namespace fourge::cpu::FOURGE_ISA {

// Calls body(std::integral_constant<size_t, count>), for a count from 1, limited to kMax.
template <size_t kMax, class Body>
FOURGE_INLINE void with_count(size_t count, const Body& body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_count<kMax - 1>(count, body);
  }
  body(std::integral_constant<size_t, kMax>{});
}

// Adds sums to a tile's values, from `totals` on.
template <size_t kCount, size_t kWidth>
FOURGE_INLINE void accumulate(const Sums<kCount, kWidth>& sums, float* totals) {
#pragma GCC unroll 16
  for (size_t token = 0; token < kCount; ++token) {
#pragma GCC unroll 4
    for (size_t v = 0; v < kWidth; ++v) {
      float* total = totals + token * Tile::kRows + v * kLanes;
      store(total, load<Floats>(total) + sums[token][v]);
    }
  }
}

// Every decoder shares this loop.
template <class Arithmetic, size_t kCount, class Panel>
[[gnu::noinline]] void multiply_panel(const Panel& panel, int64_t runs,
                                      const typename Arithmetic::Token* tokens, float* totals) {
  Sums<kCount, Arithmetic::kVectors> sums{};
#pragma GCC unroll 1
  for (int64_t run = 0; run < runs; ++run) Arithmetic::multiply(panel[run], tokens + run * kCount, sums);
  accumulate(sums, totals);
}

// x . transpose(w) for a tile. A Decoder gives runs, and a factor for each row's sums.
template <class Decoder, class Arithmetic>
class TileProduct {
 public:
  TileProduct(const fourge_tensor& w, const PackedTokens& tokens, const Tile& tile, TileValues& sums)
      : w_(w), tokens_(tokens), tile_(tile), sums_(sums) {}

  void compute() {
    memset(sums_.data(), 0, tile_.tokens * sizeof(float) * Tile::kRows);
    if (tokens_.runs() == 0 || tile_.rows == 0) return;
    const int vectors = ceil_div(tile_.rows, kLanes);
    for (int v = 0; v < kTileVectors; ++v) {
      const int64_t row = tile_.first_row + int64_t{kLanes} * smaller(v, vectors - 1);
      decoders_[v] = Decoder(w_, {{tile_.batch, row},
                                  tile_.ahead_of(row + tile_.jump, Tile::kRows),
                                  tile_.ahead_of(row, ScaleTile::kRows)});
    }
    if (tokens_.few()) {
      for (int token = 0; token < tile_.tokens; token += Arithmetic::kUnbufferedTokens) {
        with_count<Arithmetic::kUnbufferedTokens>(tile_.tokens - token, [&](auto count) {
          for (int v = 0; v < vectors; ++v) multiply_unbuffered<count>(token, v);
        });
      }
    } else {
      for (int v = 0; v < vectors; v += kVectors) multiply_by_panels(v);
    }
    apply_factors();
  }

 private:
  using Token = typename Arithmetic::Token;
  using Weights = typename Arithmetic::Weights;
  static constexpr int kVectors = Arithmetic::kVectors;
  static constexpr int kTileVectors = Tile::kRows / kLanes;
  static constexpr int kPanelBytes = 20 << 10;
  static constexpr int kPanelRuns = kPanelBytes / (kVectors * sizeof(Weights)) / kChunkRuns * kChunkRuns;
  // Expanded weights that stay in the first-level cache while the tokens pass.
  using Panel = std::array<std::array<Weights, kVectors>, kPanelRuns>;

  static_assert(kTileVectors % kVectors == 0 && kPanelRuns > 0);

  // With few tokens, weights go from the decoder straight into the sums.
  template <size_t kCount>
  [[gnu::noinline]] void multiply_unbuffered(int token, int vector) {
    const Token* tokens = tokens_.group<Token>(tile_.batch, tile_.first_token + token);
    Sums<kCount, 1> sums{};
    const Decoder decoder = decoders_[vector];
    decoder.template for_each_run<kCount <= Arithmetic::kShortBodyTokens>(
        0, tokens_.runs(), [&](const auto& run, int64_t at) __attribute__((always_inline)) {
          Arithmetic::multiply_once(run, tokens + at * kCount, sums);
        });
    accumulate(sums, totals(token, vector));
  }

  [[gnu::noinline]] void multiply_by_panels(int first_vector) {
    Panel panel;
    for (int64_t begin = 0; begin < tokens_.runs(); begin += kPanelRuns) {
      const int64_t end = smaller(begin + kPanelRuns, tokens_.runs());
      for (int v = 0; v < kVectors; ++v) {
        decoders_[first_vector + v].template for_each_run<false>(
            begin, end, [&](const auto& run, int64_t at) { Arithmetic::expand(run, panel[at - begin][v]); });
      }
      for (int token = 0; token < tile_.tokens; token += Arithmetic::kTokens) {
        const Token* group = tokens_.group<Token>(tile_.batch, tile_.first_token + token);
        with_count<Arithmetic::kTokens>(tile_.tokens - token, [&](auto count) {
          multiply_panel<Arithmetic, count>(panel, end - begin, group + begin * count,
                                            totals(token, first_vector));
        });
      }
    }
  }

  FOURGE_INLINE float* totals(int token, size_t vector) { return sums_.of_token(token) + vector * kLanes; }

  void apply_factors() {
    const float* token_factors = tokens_.factors(tile_.batch, tile_.first_token);
    for (int token = 0; token < tile_.tokens; ++token) {
      for (size_t v = 0; v < kTileVectors; ++v) {
        float* total = totals(token, v);
        store(total, load<Floats>(total) * decoders_[v].row_factors() * token_factors[token]);
      }
    }
  }

  const fourge_tensor& w_;
  const PackedTokens& tokens_;
  const Tile& tile_;
  TileValues& sums_;
  std::array<Decoder, kTileVectors> decoders_;
};

}  // namespace fourge::cpu::FOURGE_ISA
