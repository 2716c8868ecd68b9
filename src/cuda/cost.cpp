// Times are in microseconds. The constants are fitted to a sweep of every kernel and split on an H100.
#include "cuda/cost.hpp"

#include <cmath>

#include "format/tensor.hpp"

namespace fourge::gpu {
namespace {

template <class T>
float real(T count) {
  return static_cast<float>(count);
}

// Limits that overlap, but not perfectly: a little more than the largest.
float overlapped(float a, float b, float c = 0) {
  const auto fourth_power = [](float x) { return (x * x) * (x * x); };
  return std::sqrt(std::sqrt(fourth_power(a) + fourth_power(b) + fourth_power(c)));
}

float preparation_time(const Plan& plan, const fourge_tensor& w) {
  constexpr float kLaunch = 1;
  constexpr float kPerValue = 1.2e-6F;
  return plan.preparation == Preparation::kNone
             ? 0
             : kLaunch + kPerValue * real(w.batches * plan.tokens * w.columns);
}

float wgmma_step_time(const Plan& plan, const fourge_tensor& w) {
  const float tokens = real(kConfigs.at(plan.config).tokens);
  if (!is_fp4(w.type)) return larger(0.5F, 0.005F * tokens);
  if (plan.operand == FOURGE_W4A8) return 0.475F + 0.00324F * tokens;
  return larger(1.03F + 0.00516F * tokens, 0.01007F * tokens);
}

float wgmma_time(const Device& device, const Plan& plan, const fourge_tensor& w) {
  constexpr float kLaunch = 2.07F;
  constexpr float kMegabyte = 0.3F;
  constexpr float kEpiloguePerToken = 0.009F;
  const KernelConfig& config = kConfigs.at(plan.config);
  const Schedule& s = plan.schedule;
  const float tokens = real(config.tokens);
  const int clusters = device.sms / config.cluster;
  const int waves = ceil_div(s.whole_tiles, clusters);
  float steps = real(waves) * real(s.steps);
  float time = kLaunch + real(waves) * kEpiloguePerToken * tokens;
  if (s.sharers > 0) {
    const int tiles = s.shared_steps / s.steps;
    const float parts = real(s.sharers) / real(tiles) - 1;
    const float straddling = s.sharers % tiles == 0 ? 0 : 1.8F;  // some sharers then work on two tiles
    steps += real(ceil_div(s.shared_steps, s.sharers));
    time += 1.58F + straddling + parts * (0.39F + 0.00426F * tokens) +
            tokens * (kEpiloguePerToken + 0.01F * real(s.sharers) / real(clusters));
  }
  return time + overlapped(steps * wgmma_step_time(plan, w), kMegabyte * megabytes_of(w));
}

}  // namespace

float megabytes_of(const fourge_tensor& w) {
  return real(w.batches * w.rows * w.columns) *
         (is_fp4(w.type) ? 9e-6F / 16 : 1e-6F * real(element_bytes(w.type)));
}

float estimate_microseconds(const Device& device, const KernelConfig& config, const FewLaunch& launch) {
  constexpr float kMegabyte = 0.273F;
  constexpr float kWarpSetUp = 0.2F;
  constexpr float kWave = 1.25F;
  constexpr float kCrowding = 3.75F;  // a full SM has no room for the next kernel to start in
  constexpr float kLastWave = 0.31F;
  const int warps = launch.warps;
  const int steps = launch.steps;
  const float blocks_per_sm = std::ceil(real(launch.blocks) / real(device.sms));
  const int by_memory =
      (device.shared_bytes + 1024) / (warps * sm80::team_bytes(config) + sm80::kTableBytes + 1024);
  const float room = real(larger(smaller(by_memory, 65536 / (32 * sm80::registers(config) * warps)), 1));
  const float waves = std::ceil(blocks_per_sm / room);

  const float step_work = real(config.rows / 16) * (0.0277F + 0.0062F * real(ceil_div(config.tokens, 8))) +
                          0.0022F * real(config.tokens);
  const float issue = blocks_per_sm * (real(steps) * step_work + real(warps) * kWarpSetUp);
  const float wave = real(ceil_div(steps, warps)) * (0.062F + 4.9F * step_work) + kWave;
  return overlapped(issue, waves * wave, kMegabyte * launch.megabytes) +
         kCrowding * smaller(blocks_per_sm / room, 1.0F) + (waves > 1 ? kLastWave * wave : 0);
}

bool suits(const KernelConfig& config, int tokens) {
  constexpr int kMostFewTokens = 32;
  if (config.family == Family::kFew)
    return tokens <= kMostFewTokens && config.tokens == (tokens <= 2 ? 2 : tokens <= 8 ? 8 : 16);
  if (config.family != Family::kWgmma || config.tokens >= 2 * int64_t{larger(tokens, 16)}) return false;
  return config.tokens >= tokens || config.tokens == 256 ||
         (config.tokens >= 64 && 4 * config.tokens >= tokens);
}

float estimate_microseconds(const Device& device, const Plan& plan, const fourge_tensor& w) {
  const Family family = kConfigs.at(plan.config).family;
  if (family == Family::kFew) {
    const FewLaunch launch{few_blocks(plan, w, 128), plan.splits,
                           static_cast<int>(ceil_div(w.columns, sm80::kStep)), megabytes_of(w)};
    return preparation_time(plan, w) + estimate_microseconds(device, kConfigs.at(plan.config), launch);
  }
  return family == Family::kWgmma ? preparation_time(plan, w) + wgmma_time(device, plan, w) : 0;
}

}  // namespace fourge::gpu
