// What one projection of the experts multiplies, before it has the form that tensor cores read.
#pragma once

#include "cuda/configs.hpp"
#include "cuda/product.hpp"
#include "format/moe.hpp"

namespace fourge::gpu {

enum class RowsBy { kToken, kPair, kPlace };

struct ExpertInput {
  fourge_tensor x;
  fourge_tensor multiplier;  // if present, the input is activation(x) * multiplier
  fourge_activation activation;
  RowsBy x_rows;
  fourge_experts experts;
  fourge_routing routing;
  bool rounds;  // to the experts' format, for w4a4
  bool weighs;  // by the routing weights, before that
  bool scaled;  // x is quantized, and the experts' input scales multiply it
};

ExpertInput first_input(const MoeCall& call);
// `hidden` is where the first projection leaves its results.
ExpertInput second_input(const MoeCall& call, Family family, void* hidden);

// A row for each pair, aligned and padded to whole runs.
fourge_tensor pair_rows(const MoeCall& call, fourge_type type, int64_t columns, void* data);

// Whether a token's pairs all have the same input.
FOURGE_INLINE bool is_shared_by_slots(const ExpertInput& input) {
  const bool scales_differ =
      input.experts.input_scale != nullptr && input.experts.input_scope == FOURGE_PER_BATCH;
  return input.x_rows == RowsBy::kToken && !input.weighs && !(input.rounds && scales_differ);
}

inline int row_count(const ExpertInput& input) {
  return is_shared_by_slots(input) ? token_count(input.routing) : pair_count(input.routing);
}

// Whether the input is x as it stands, a 16-bit matrix with aligned rows.
FOURGE_INLINE bool can_copy(const ExpertInput& input) {
  const fourge_tensor& x = input.x;
  return (x.type == FOURGE_BF16 || x.type == FOURGE_FP16) && x.batches == 1 && has_aligned_rows(x) &&
         input.multiplier.type == FOURGE_NONE && !input.rounds;
}

// The 16-bit type that holds the input exactly or, if splits(), as the sum of two rows.
inline fourge_type sixteen_bit_type(const ExpertInput& input) {
  return input.x.type == FOURGE_FP16 && !input.rounds ? FOURGE_FP16 : FOURGE_BF16;
}

FOURGE_INLINE bool splits(const ExpertInput& input) { return input.x.type == FOURGE_FP32 && !input.rounds; }

}  // namespace fourge::gpu
