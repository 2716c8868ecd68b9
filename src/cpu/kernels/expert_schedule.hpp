// Sorts a call's (token, slot) pairs by expert, and cuts the experts' products into tiles.
#pragma once

#include "cpu/kernels/schedule.hpp"
#include "cpu/kernels/tokens.hpp"
#include "format/moe.hpp"

namespace fourge::cpu::FOURGE_ISA {

// Gives each pair that has an expert a row, so that an expert's rows are adjacent.
class SortedPairs {
 public:
  // `rows` has room for every pair. The ids have been checked.
  SortedPairs(const fourge_routing& routing, int experts, int32_t* rows) : rows_(rows), experts_(experts) {
    const int pairs = pair_count(routing);
    for (int pair = 0; pair < pairs; ++pair) {
      const int expert = expert_of(routing, pair, experts);
      rows[pair] = expert < 0 ? kSkipped : firsts_[expert + 1]++;
    }
    for (int expert = 0; expert < experts; ++expert) firsts_[expert + 1] += firsts_[expert];
    for (int pair = 0; pair < pairs; ++pair) {
      if (rows[pair] != kSkipped) rows[pair] += firsts_[expert_id(routing, pair)];
    }
  }

  static constexpr int32_t kSkipped = -1;

  [[nodiscard]] int experts() const { return experts_; }
  [[nodiscard]] int64_t row_of(int pair) const { return rows_[pair]; }
  [[nodiscard]] TokenRange rows_of_expert(int expert) const {
    return {firsts_[expert], firsts_[expert + 1] - firsts_[expert]};
  }

 private:
  std::array<int32_t, FOURGE_MOST_EXPERTS + 1> firsts_{};
  const int32_t* rows_;
  int experts_;
};

// A strip is the tiles that go down one expert's weights with the same tokens. A tile's batch is its expert.
class ExpertSchedule {
 public:
  ExpertSchedule(const SortedPairs& pairs, int64_t columns, int token_group)
      : pairs_(pairs), columns_(columns), token_group_(token_group) {
    for (int expert = 0; expert < pairs.experts(); ++expert) {
      const int64_t tokens = pairs.rows_of_expert(expert).count;
      const int64_t strips = tokens == 0 ? 0 : ceil_div(tokens, tokens_per_tile(tokens, token_group));
      first_strips_[expert + 1] = first_strips_[expert] + static_cast<int32_t>(strips);
    }
  }

  [[nodiscard]] int64_t tiles_per_strip() const { return ceil_div(columns_, Tile::kRows); }
  [[nodiscard]] int64_t count() const { return first_strips_[pairs_.experts()] * tiles_per_strip(); }

  [[nodiscard]] Tile operator[](int64_t index) const {
    const int64_t strip = index / tiles_per_strip();
    const int expert = expert_with(strip);
    const TokenRange rows = pairs_.rows_of_expert(expert);
    const int64_t tile_tokens = tokens_per_tile(rows.count, token_group_);
    const int64_t before = (strip - first_strips_[expert]) * tile_tokens;
    const int64_t first_row = index % tiles_per_strip() * Tile::kRows;
    return {expert, rows.first + before, first_row,
            static_cast<int>(smaller(rows.count - before, tile_tokens)),
            static_cast<int>(smaller<int64_t>(columns_ - first_row, Tile::kRows))};
  }

 private:
  // Not std::upper_bound, whose copy for one instruction set could be linked into another.
  [[nodiscard]] int expert_with(int64_t strip) const {
    int expert = 0;
    for (int step = FOURGE_MOST_EXPERTS / 2; step > 0; step /= 2) {
      if (expert + step < pairs_.experts() && first_strips_[expert + step] <= strip) expert += step;
    }
    return expert;
  }

  std::array<int32_t, FOURGE_MOST_EXPERTS + 1> first_strips_{};
  const SortedPairs& pairs_;
  int64_t columns_;
  int token_group_;
};

}  // namespace fourge::cpu::FOURGE_ISA
