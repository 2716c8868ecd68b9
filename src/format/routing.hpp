// A router's arithmetic: scores, and the order in which experts are taken.
#pragma once

#include <cmath>

#include "format/activation.hpp"
#include "format/tensor.hpp"

namespace fourge {

// A GPU gives each group a lane.
inline constexpr int kMostGroups = 32;

// Keeps the order of numbers, and puts a NaN above them all, as torch.topk does.
using Rank = uint32_t;
// Below the rank of minus infinity, so that a token's experts are distinct whatever its logits.
inline constexpr Rank kOutOfReach = 0;

FOURGE_INLINE bool is_nan(float value) { return magnitude_bits(value) > kInfinityBits; }

// Without branches, so that a lane works on several at once.
FOURGE_INLINE Rank rank_of(float value) {
  const uint32_t bits = bits_of(value + 0.0F);  // minus zero becomes zero
  const auto all_if_negative = static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31);
  return (bits ^ (all_if_negative | kSignBit)) | (is_nan(value) ? ~0U : 0U);
}

FOURGE_INLINE float value_of_rank(Rank rank) { return float_of(rank >= kSignBit ? rank - kSignBit : ~rank); }

FOURGE_INLINE bool limits_groups(const fourge_route_args& args) { return args.top_groups < args.groups; }

// Logits have the order of their scores, and keep it where those saturate or underflow.
FOURGE_INLINE bool ranks_logits(const fourge_route_args& args) {
  return args.bias.type == FOURGE_NONE && !limits_groups(args);
}

FOURGE_INLINE float exponential(float x) {
#ifdef __CUDA_ARCH__
  return exp2_approx(x * kLog2E);
#else
  return std::exp(x);
#endif
}

FOURGE_INLINE float sigmoid(float logit) { return reciprocal_approx(1 + exponential(-logit)); }

// How a group of experts ranks among the others.
FOURGE_INLINE Rank rank_of_group(const Rank* ranks, int count, int voters) {
  Rank first = kOutOfReach;
  Rank second = kOutOfReach;
  for (int i = 0; i < count; ++i) {
    second = larger(second, smaller(first, ranks[i]));
    first = larger(first, ranks[i]);
  }
  return voters == 1 ? first : rank_of(value_of_rank(first) + value_of_rank(second));
}

// `total` is the sum of the token's chosen scores. If they all underflowed, its weights are zero.
FOURGE_INLINE float weight_of_score(const fourge_route_args& args, float score, float total) {
  return (args.renormalize != 0 ? score * reciprocal_approx(larger(total, 0x1p-126F)) : score) * args.scale;
}

FOURGE_INLINE void store_pair(const fourge_routing& routing, int64_t token, int slot, int expert,
                              float weight) {
  const int64_t pair = token * routing.weights.columns + slot;
  if (routing.id_bytes == 8) {
    static_cast<int64_t*>(routing.ids)[pair] = expert;
  } else {
    static_cast<int32_t*>(routing.ids)[pair] = expert;
  }
  store_element(routing.weights, 0, token, slot, weight);
}

}  // namespace fourge
