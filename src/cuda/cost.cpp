#include "cuda/cost.hpp"

namespace fourge::gpu {

float estimate_microseconds(const Device& device, const Plan& plan, const fourge_tensor& w) {
  const KernelConfig& config = kConfigs.at(plan.config);
  float time = plan.preparation == Preparation::kNone ? 0 : 2;
  if (config.family == Family::kUniversal) return 1e30F;
  if (config.family != Family::kWgmma) {
    const float blocks = w.batches * ceil_div(plan.tokens, config.tokens) * ceil_div(w.rows, config.rows);
    return time +
           blocks / device.sms * w.columns *
               (config.rows * 0.56F + smaller(plan.tokens, config.tokens) * 0.8F) / 24000 +
           2.F / plan.splits;
  }
  const Schedule& s = plan.schedule;
  const float step = larger(0.6F, config.tokens * (plan.operand == FOURGE_W4A8 ? 0.0052F : 0.0104F));
  time += 2 + ceil_div(s.whole_tiles, s.workers) * (s.steps * step + 1);
  if (s.sharers > 0)
    time += ceil_div(s.shared_steps, s.sharers) * step + 1.5F + plan.splits * config.tokens * 0.006F;
  return time;
}

}  // namespace fourge::gpu
