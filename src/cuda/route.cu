// A warp routes a token. Lane l holds experts l, l + 32 and so on, and ends with the token's slot l.
#include "cuda/primitives.cuh"
#include "cuda/route.hpp"
#include "format/moe.hpp"
#include "format/routing.hpp"

namespace fourge::gpu {
namespace {

constexpr int kTokensPerBlock = 4;
constexpr uint32_t kNoCandidate = ~0U;
// 20 bits make the quotient of two numbers up to 1024 exact.
constexpr int kReciprocalBits = 20;

static_assert(FOURGE_MOST_EXPERTS_PER_TOKEN <= kWarp && kMostGroups <= kWarp && FOURGE_MOST_EXPERTS <= 1024);

struct Router : fourge_route_args {
  int group_size;
  int group_size_reciprocal;

  [[nodiscard]] FOURGE_DEVICE int experts() const { return static_cast<int>(logits.columns); }
  [[nodiscard]] FOURGE_DEVICE int group_of(int expert) const {
    return expert * group_size_reciprocal >> kReciprocalBits;
  }
};

FOURGE_DEVICE int expert_at(int index) { return index * kWarp + lane_index(); }

// The compiler turns a choice between computed values into branches, which a lane takes one by one.
FOURGE_DEVICE uint32_t mask_if(bool condition) { return condition ? ~0U : 0U; }

FOURGE_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// A lane's share of a row, not yet converted, so that all of a token's loads are in flight together.
template <int PerLane>
class RawRow {
 public:
  // An absent row, and what lies past a row's end, read as zero.
  FOURGE_DEVICE RawRow(const fourge_tensor& t, int row, int columns) : type_(t.type) {
    if (type_ == FOURGE_FP32) {
      load<uint32_t>(t, row, columns);
    } else if (type_ != FOURGE_NONE) {
      load<uint16_t>(t, row, columns);
    }
  }

  FOURGE_DEVICE float operator[](int index) const {
    const uint32_t bits = bits_[index];
    const float half = Fp16{static_cast<uint16_t>(bits)}.value();
    return float_of(
        select_bits(mask_if(type_ == FOURGE_FP16), bits_of(half), bits << (type_ == FOURGE_BF16 ? 16 : 0)));
  }

 private:
  template <class Word>
  FOURGE_DEVICE void load(const fourge_tensor& t, int row, int columns) {
    const Word* word = static_cast<const Word*>(t.data) + element_index(t, 0, row, lane_index());
#pragma unroll
    for (int i = 0; i < PerLane; ++i, word += kWarp * t.column_stride) {
      if (expert_at(i) < columns) bits_[i] = *word;
    }
  }

  fourge_type type_;
  uint32_t bits_[PerLane] = {};
};

template <int PerLane>
FOURGE_DEVICE Rank highest(const Rank (&ranks)[PerLane]) {
  Rank best = ranks[0];
#pragma unroll
  for (int i = 1; i < PerLane; ++i) best = max(best, ranks[i]);
  return best;
}

// The first of the warp's highest ranks, which is then put out of reach.
template <int PerLane>
FOURGE_DEVICE int take_best(Rank (&ranks)[PerLane]) {
  const Rank mine = highest(ranks);
  const Rank best = __reduce_max_sync(kAllLanes, mine);
  uint32_t candidate = kNoCandidate;
#pragma unroll
  for (int i = PerLane - 1; i >= 0; --i) candidate = ranks[i] == mine ? expert_at(i) : candidate;
  const auto taken = static_cast<int>(__reduce_min_sync(kAllLanes, mine == best ? candidate : kNoCandidate));
#pragma unroll
  for (int i = 0; i < PerLane; ++i) ranks[i] = expert_at(i) == taken ? kOutOfReach : ranks[i];
  return taken;
}

// Lane g reads group g from `table`, where a gap after each group keeps the lanes in different banks.
template <int PerLane>
FOURGE_DEVICE void keep_best_groups(const Router& router, Rank (&ranks)[PerLane], Rank* table) {
  int group[PerLane];
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    group[i] = min(router.group_of(expert_at(i)), router.groups - 1);
    table[expert_at(i) + group[i]] = ranks[i];
  }
  __syncwarp();
  Rank own_group[1] = {kOutOfReach};
  if (lane_index() < router.groups) {
    own_group[0] =
        rank_of_group(table + lane_index() * (router.group_size + 1), router.group_size, router.group_voters);
  }
  uint32_t kept = 0;
#pragma unroll 1
  for (int taken = 0; taken < router.top_groups; ++taken) kept |= 1U << take_best(own_group);
#pragma unroll
  for (int i = 0; i < PerLane; ++i) ranks[i] = (kept >> group[i] & 1) != 0 ? ranks[i] : kOutOfReach;
}

// Turns logits into scores, in place.
template <int PerLane>
FOURGE_DEVICE void score(fourge_scoring scoring, float peak, float (&values)[PerLane]) {
  if (scoring == FOURGE_SIGMOID) {
#pragma unroll
    for (float& value : values) value = sigmoid(value);
    return;
  }
  float total = 0;
#pragma unroll
  for (float& value : values) {
    value = exponential(value - peak);
    total += value;
  }
  const float reciprocal = reciprocal_approx(warp_sum(total));
#pragma unroll
  for (float& value : values) value *= reciprocal;
}

template <int PerLane>
__global__ void __launch_bounds__(kTokensPerBlock* kWarp)
    route_kernel(const __grid_constant__ Router router) {
  __shared__ float all_scores[kTokensPerBlock][PerLane * kWarp];
  __shared__ Rank group_tables[kTokensPerBlock][PerLane * kWarp + kMostGroups];
  const int warp = warp_index();
  const int token = static_cast<int>(blockIdx.x) * kTokensPerBlock + warp;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (token >= token_count(router.out)) return;

  const RawRow<PerLane> logits(router.logits, token, router.experts());
  const RawRow<PerLane> bias(router.bias, 0, router.experts());
  const auto exists = [&](int index) { return mask_if(expert_at(index) < router.experts()); };
  float scores[PerLane];
  Rank ranks[PerLane];
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    scores[i] = float_of(select_bits(exists(i), bits_of(logits[i]), kSignBit | kInfinityBits));
    ranks[i] = select_bits(exists(i), rank_of(scores[i]), kOutOfReach);
  }
  const float peak = value_of_rank(__reduce_max_sync(kAllLanes, highest(ranks)));
  score(router.scoring, peak, scores);
#pragma unroll
  for (int i = 0; i < PerLane; ++i) all_scores[warp][expert_at(i)] = scores[i];
  if (!ranks_logits(router)) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i)
      ranks[i] = select_bits(exists(i), rank_of(scores[i] + bias[i]), kOutOfReach);
    if (limits_groups(router)) keep_best_groups(router, ranks, group_tables[warp]);
  }

  int expert = 0;
#pragma unroll 1
  for (int slot = 0; slot < top_k(router.out); ++slot) {
    const int taken = take_best(ranks);
    expert = slot == lane_index() ? taken : expert;
  }
  __syncwarp();
  const bool has_slot = lane_index() < top_k(router.out);
  const float chosen = has_slot ? all_scores[warp][expert] : 0;
  const float weight = weight_of_score(router, chosen, warp_sum(chosen));
  if (has_slot) store_pair(router.out, token, lane_index(), expert, is_nan(peak) ? peak : weight);
}

template <int PerLane = 2>
auto kernel_for(int experts) -> void (*)(Router) {
  if constexpr (PerLane * kWarp < FOURGE_MOST_EXPERTS) {
    if (experts > PerLane * kWarp) return kernel_for<2 * PerLane>(experts);
  }
  return route_kernel<PerLane>;
}

}  // namespace

void route(const Queue& queue, const fourge_route_args& args) {
  const auto experts = static_cast<int>(args.logits.columns);
  const int group_size = experts / args.groups;
  queue.launch(kernel_for(experts),
               {dim3(ceil_div(token_count(args.out), kTokensPerBlock)), kTokensPerBlock * kWarp},
               {args, group_size, ceil_div(1 << kReciprocalBits, group_size)});
}

}  // namespace fourge::gpu
