// The constants are fitted to an H100.
#include "cuda/moe/cost.hpp"

#include <cmath>

#include "cuda/cost.hpp"

namespace fourge::gpu {
namespace {

// The share of the experts that get a token.
float active_share(const fourge_tensor& w, const fourge_routing& routing) {
  const float each = smaller(static_cast<float>(top_k(routing)) / static_cast<float>(w.batches), 1.0F);
  return 1 - std::pow(1 - each, static_cast<float>(token_count(routing)));
}

float mean_load(const MoeCall& call) {
  return static_cast<float>(pair_count(call.routing)) / static_cast<float>(call.down.w.batches);
}

}  // namespace

bool suits_load(const KernelConfig& config, const MoeCall& call) {
  const float load = mean_load(call);
  return config.tokens == (load <= 52 ? 64 : load <= 150 ? 160 : 256);
}

bool fits_one_tile(const KernelConfig& config, const MoeCall& call) {
  return mean_load(call) <= static_cast<float>(config.tokens);
}

float active_megabytes(const fourge_tensor& w, const fourge_routing& routing) {
  return megabytes_of(w) * active_share(w, routing);
}

// Only pairs compete with groups, and only at loads where reading the weights sets the time.
float estimate_microseconds(const MoePlan& plan, const MoeCall& call) {
  const float all = megabytes_of(call.down.w) + (call.is_down_only() ? 0 : megabytes_of(call.up.w));
  const float by_pairs = all * mean_load(call);
  const float active = all * active_share(call.down.w, call.routing);
  if (plan.family() == Family::kPairs) return 7 + 0.36F * by_pairs;
  if (plan.family() == Family::kGeneral) return 20 + 1.05F * active + 0.03F * by_pairs;
  return 13 + (plan.second.operand == FOURGE_W4A8 ? 0.355F : 0.375F) * active;
}

}  // namespace fourge::gpu
