#include "ops/routing.hpp"

#include "common/error.hpp"
#include "format/moe.hpp"
#include "ops/checks.hpp"

namespace fourge {

void check_expert_count(const char* name, const fourge_tensor& tensor, int64_t experts) {
  require(experts >= 1 && experts <= FOURGE_MOST_EXPERTS, name, " is ", Shape{tensor},
          ", but there must be from 1 to ", FOURGE_MOST_EXPERTS, " experts");
}

void check_routing(const fourge_routing& routing) {
  constexpr int64_t kTooManyPairs = int64_t{1} << 30;
  const fourge_tensor& weights = routing.weights;
  check_plain("expert_weights", weights);
  check_one_matrix("expert_weights", weights);
  require(weights.columns <= FOURGE_MOST_EXPERTS_PER_TOKEN, "expert_weights is ", Shape{weights},
          ", but a token has at most ", FOURGE_MOST_EXPERTS_PER_TOKEN, " experts");
  require(weights.rows * weights.columns < kTooManyPairs, "expert_weights is ", Shape{weights},
          ", but there must be fewer than 2^30 pairs of a token and an expert");
  require(routing.id_bytes == 4 || routing.id_bytes == 8, "id_bytes is ", routing.id_bytes,
          ", but must be 4 or 8");
  if (is_empty(weights)) return;
  require(routing.ids != nullptr, "expert_ids is NULL");
  check_alignment("expert_ids", routing.ids, routing.id_bytes);
}

void check_expert_ids(const fourge_routing& routing, int64_t experts) {
  for (int pair = 0; pair < pair_count(routing); ++pair) {
    if (expert_of(routing, pair, experts) != kBadExpert) continue;
    fail(FOURGE_INVALID_ARGUMENT, "expert_ids is ", expert_id(routing, pair), " at token ",
         pair / top_k(routing), ", slot ", pair % top_k(routing), ", but must be from 0 to ", experts - 1,
         ", or -1 for no expert");
  }
}

}  // namespace fourge
