#include "cpu/route.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "cpu/threads.hpp"
#include "format/moe.hpp"
#include "format/routing.hpp"

namespace fourge::cpu {
namespace {

// Turns logits into scores, in place.
void score(fourge_scoring scoring, std::span<float> values) {
  if (scoring == FOURGE_SIGMOID) {
    for (float& value : values) value = sigmoid(value);
    return;
  }
  const float peak = *std::max_element(values.begin(), values.end());
  for (float& value : values) value = exponential(value - peak);
  const auto total = static_cast<float>(std::accumulate(values.begin(), values.end(), 0.0));
  for (float& value : values) value /= total;
}

// The index of the first of the highest ranks, which is then put out of reach.
int take_best(std::span<Rank> ranks) {
  const auto best = std::max_element(ranks.begin(), ranks.end());
  *best = kOutOfReach;
  return static_cast<int>(best - ranks.begin());
}

void keep_best_groups(const fourge_route_args& args, std::span<Rank> ranks) {
  const auto size = static_cast<int>(ranks.size() / args.groups);
  const auto members = [&](size_t group) { return ranks.subspan(group * size, size); };
  std::array<Rank, kMostGroups> groups{};
  for (int group = 0; group < args.groups; ++group) {
    groups[group] = rank_of_group(members(group).data(), size, args.group_voters);
  }
  for (int taken = 0; taken < args.top_groups; ++taken) take_best(groups);
  for (int group = 0; group < args.groups; ++group) {
    if (groups[group] != kOutOfReach) std::fill_n(members(group).begin(), size, kOutOfReach);
  }
}

void route_token(const fourge_route_args& args, int64_t token) {
  std::array<float, FOURGE_MOST_EXPERTS> all_scores;
  std::array<Rank, FOURGE_MOST_EXPERTS> all_ranks;
  const auto experts = static_cast<int>(args.logits.columns);
  const std::span scores = std::span(all_scores).first(experts);
  const std::span ranks = std::span(all_ranks).first(experts);

  for (int expert = 0; expert < experts; ++expert)
    scores[expert] = load_element(args.logits, 0, token, expert);
  const bool has_nan = std::any_of(scores.begin(), scores.end(), [](float logit) { return is_nan(logit); });
  for (int expert = 0; expert < experts; ++expert) ranks[expert] = rank_of(scores[expert]);
  score(args.scoring, scores);
  if (!ranks_logits(args)) {
    for (int expert = 0; expert < experts; ++expert) {
      ranks[expert] = rank_of(scores[expert] + load_bias(args.bias, 0, expert));
    }
  }
  if (limits_groups(args)) keep_best_groups(args, ranks);

  std::array<int, FOURGE_MOST_EXPERTS_PER_TOKEN> chosen{};
  float total = 0;
  for (int slot = 0; slot < top_k(args.out); ++slot) {
    chosen[slot] = take_best(ranks);
    total += scores[chosen[slot]];
  }
  for (int slot = 0; slot < top_k(args.out); ++slot) {
    const float weight = has_nan ? float_of(kNanBits) : weight_of_score(args, scores[chosen[slot]], total);
    store_pair(args.out, token, slot, chosen[slot], weight);
  }
}

}  // namespace

void route(const fourge_context& context, const fourge_route_args& args) {
  constexpr int kCyclesPerScore = 20;
  for_each_task(context, {token_count(args.out), args.logits.columns * (kCyclesPerScore + top_k(args.out))},
                [&](int64_t token) { route_token(args, token); });
}

}  // namespace fourge::cpu
