#include "cuda/moe/cost.hpp"

namespace fourge::gpu {

float estimate_pairs(const Device&, const Projection& plan, const ExpertInput& input, int) {
  return (pair_count(input.routing) <= input.experts.w.batches / 2 || token_count(input.routing) == 1 ? 1.F : 1000.F) + 0.01F * float((plan.splits - 4) * (plan.splits - 4));
}
float estimate_groups(const Device&, const MoePlan& plan, const MoeCall& call) {
  const float load = float(pair_count(call.routing)) / float(call.down.w.batches);
  const int wanted = load <= 40 ? 48 : load <= 140 ? 160 : 256;
  return plan.family() == Family::kGeneral ? 100.F : plan.tile_tokens == wanted ? 10.F : 20.F;
}

}  // namespace fourge::gpu
