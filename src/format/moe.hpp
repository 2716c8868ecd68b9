// A mixture-of-experts call as the back ends see it, and where its pairs' values are.
#pragma once

#include "format/tensor.hpp"

namespace fourge {

// moe_down is a call with no up.w, whose x is `gate` and has a row for each pair.
struct MoeCall : fourge_moe_args {
  fourge_tensor multiplier;  // moe_down's `up`, if it has one: h = activation(x) * multiplier

  [[nodiscard]] FOURGE_INLINE bool is_down_only() const { return up.w.type == FOURGE_NONE; }
  [[nodiscard]] FOURGE_INLINE fourge_type hidden_type() const {
    return is_plain(x.type) ? x.type : FOURGE_BF16;
  }
};

// Pairs number less than 2^30.
FOURGE_INLINE int token_count(const fourge_routing& routing) {
  return static_cast<int>(routing.weights.rows);
}
FOURGE_INLINE int top_k(const fourge_routing& routing) { return static_cast<int>(routing.weights.columns); }
FOURGE_INLINE int pair_count(const fourge_routing& routing) { return token_count(routing) * top_k(routing); }

FOURGE_INLINE int64_t expert_id(const fourge_routing& routing, int pair) {
  return routing.id_bytes == 8 ? static_cast<const int64_t*>(routing.ids)[pair]
                               : static_cast<const int32_t*>(routing.ids)[pair];
}

inline constexpr int kBadExpert = -2;

// An expert, FOURGE_NO_EXPERT or kBadExpert.
FOURGE_INLINE int expert_among(int64_t id, int64_t experts) {
  return id >= FOURGE_NO_EXPERT && id < experts ? static_cast<int>(id) : kBadExpert;
}

FOURGE_INLINE int expert_of(const fourge_routing& routing, int pair, int64_t experts) {
  return expert_among(expert_id(routing, pair), experts);
}

FOURGE_INLINE float routing_weight(const fourge_routing& routing, int pair) {
  const uint32_t k = narrow(routing.weights.columns);
  return load_element(routing.weights, 0, narrow(pair) / k, narrow(pair) % k);
}

// Null if the experts have none.
FOURGE_INLINE const float* input_scale_of(const fourge_experts& experts, int expert) {
  if (experts.input_scale == nullptr) return nullptr;
  return experts.input_scale + (experts.input_scope == FOURGE_PER_BATCH ? expert : 0);
}

// Of a tensor's rows in all its batches.
FOURGE_INLINE RowIndex flat_row(const fourge_tensor& t, int index) {
  return {narrow(index) / narrow(t.rows), narrow(index) % narrow(t.rows)};
}

}  // namespace fourge
