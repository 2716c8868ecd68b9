#include "cuda/plan.hpp"

#include <charconv>
#include <cstdio>
#include <limits>
#include <optional>
#include <string_view>
#include <utility>

#include "common/error.hpp"
#include "cuda/cost.hpp"
#include "cuda/product.hpp"

namespace fourge::gpu {
namespace {

constexpr int64_t kMostBlocks = std::numeric_limits<int>::max() / 2;

// Why a kernel cannot take a call, or nullptr if it can.
const char* obstacle(const Device& device, const KernelConfig& config, const fourge_linear_args& args) {
  if (!is_available(device, config)) return "this device does not have it";
  if (config.family != Family::kGeneral && (args.w.columns == 0 || !has_aligned_codes(args.w))) {
    return "it needs K to be a positive multiple of 32, and codes and scales aligned to 16 bytes";
  }
  if (config.family == Family::kWgmma && args.x.type == FOURGE_FP32 &&
      args.precision == FOURGE_PRECISION_W4A16) {
    return "it does not take fp32 inputs in w4a16";
  }
  const int64_t tiles = args.w.batches * ceil_div(2 * args.x.rows, config.tokens) *
                        ceil_div(round_up(args.w.rows, 128), config.rows);
  return tiles > kMostBlocks || 2 * args.x.batches * args.x.rows > kMostBlocks ? "the result is too large"
                                                                               : nullptr;
}

// With `fp8`, the kernel multiplies in 8 bits; otherwise exactly, in 16.
Preparation preparation_for(const fourge_linear_args& args, bool fp8) {
  if (fp8) return args.x.type == FOURGE_W4A8 ? Preparation::kNone : Preparation::kW4a8;
  if (!is_plain(args.x.type)) return Preparation::kExpand;
  if (args.precision == FOURGE_PRECISION_W4A4) return Preparation::kW4a4;
  if (args.x.type == FOURGE_FP32) return Preparation::kSplit;
  return can_map(args.x) ? Preparation::kNone : Preparation::kCopy;
}

bool allows_fp8(const KernelConfig& config, const fourge_linear_args& args) {
  const bool rounds =
      args.x.type == FOURGE_W4A8 || (is_plain(args.x.type) && args.precision == FOURGE_PRECISION_W4A8);
  return config.family == Family::kWgmma && rounds;
}

Plan begin_plan(int config, const fourge_linear_args& args, bool fp8) {
  Plan plan{};
  plan.config = config;
  plan.preparation = preparation_for(args, fp8);
  const bool as_given = plan.preparation == Preparation::kNone || plan.preparation == Preparation::kCopy;
  plan.operand = fp8 ? FOURGE_W4A8 : as_given ? args.x.type : FOURGE_BF16;
  plan.tokens = static_cast<int>(plan.preparation == Preparation::kSplit ? 2 * args.x.rows : args.x.rows);
  return plan;
}

int most_splits(const Device& device, const Plan& plan, const fourge_tensor& w) {
  const KernelConfig& config = kConfigs.at(plan.config);
  if (config.family == Family::kGeneral) return 1;
  if (config.family == Family::kWgmma)
    return static_cast<int>(smaller<int64_t>(device.sms / config.cluster, ceil_div(w.columns, sm90::kStep)));
  const int fitting = (device.shared_bytes - sm80::kTableBytes) / sm80::team_bytes(config);
  return static_cast<int>(
      smaller<int64_t>(smaller(sm80::most_warps(config), fitting), ceil_div(w.columns, sm80::kStep)));
}

Schedule schedule_for(const Device& device, const Plan& plan, const fourge_tensor& w) {
  constexpr int kBandRows = 24 * 128;  // makes a wave's tokens and weights about equal in bytes
  const KernelConfig& config = kConfigs.at(plan.config);
  Schedule s{};
  s.row_tiles = static_cast<int>(ceil_div(w.rows, config.rows * config.cluster));
  s.token_tiles = ceil_div(plan.tokens, config.tokens);
  s.steps = static_cast<int>(ceil_div(w.columns, sm90::kStep));
  s.band = ceil_div(s.row_tiles, ceil_div(w.rows, kBandRows));
  const int tiles = static_cast<int>(w.batches) * s.row_tiles * s.token_tiles;
  const int clusters = device.sms / config.cluster;
  const int leftover = plan.splits > 1 ? tiles % clusters : 0;
  s.whole_tiles = tiles - leftover;
  s.shared_steps = leftover * s.steps;
  s.sharers = smaller(leftover * plan.splits, clusters);
  s.workers = larger(smaller(s.whole_tiles, clusters), s.sharers);
  return s;
}

void set_splits(const Device& device, const fourge_tensor& w, int splits, Plan& plan) {
  plan.splits = splits;
  if (kConfigs.at(plan.config).family == Family::kWgmma) plan.schedule = schedule_for(device, plan, w);
}

// The kernel before this one is still streaming its own weights through L2, so take only a part.
int prefetch_steps_for(const Device& device, const Plan& plan, const fourge_tensor& w) {
  const KernelConfig& config = kConfigs.at(plan.config);
  const int64_t weights = int64_t{device.l2_bytes} / 3 * 16 / 9;
  if (config.family == Family::kWgmma) {
    return static_cast<int>(weights /
                            (int64_t{plan.schedule.workers} * config.cluster * config.rows * sm90::kStep));
  }
  if (config.family == Family::kGeneral) return 0;
  const int64_t running_rows =
      smaller<int64_t>(w.batches * w.rows, int64_t{device.sms} * config.rows * (32 / plan.splits));
  return static_cast<int>(smaller(weights / running_rows, w.columns) / sm80::kStep);
}

WorkspaceLayout layout_for(const Plan& plan, const fourge_tensor& w) {
  const KernelConfig& config = kConfigs.at(plan.config);
  const int64_t rows = plan.preparation == Preparation::kNone ? 0 : w.batches * plan.tokens;
  const int64_t sharing_blocks = int64_t{plan.schedule.sharers} * config.cluster;
  WorkspaceLayout layout{};
  const auto reserve = [&](int64_t bytes) {
    return std::exchange(layout.bytes, layout.bytes + round_up(bytes, 256));
  };
  layout.operand = reserve(rows * (plan.operand == FOURGE_W4A8 ? W4a8::row_bytes(w.columns) : 2 * w.columns));
  layout.token_scales = reserve(rows * 4);
  layout.partial_sums = reserve(sharing_blocks * config.rows * config.tokens * 4);
  layout.flags = reserve(sharing_blocks * sm90::kConsumerWarps * 8);
  return layout;
}

class Search {
 public:
  Search(const Device& device, const fourge_linear_args& args) : device_(device), args_(args) {}

  // `splits` is 0 for the best number.
  void consider(int config, bool fp8, int splits) {
    Plan plan = begin_plan(config, args_, fp8);
    if (plan.preparation == Preparation::kSplit && kConfigs.at(config).family == Family::kWgmma) return;
    const int most = most_splits(device_, plan, args_.w);
    if (splits > 0) return offer(plan, smaller(splits, most));
    for (const int choice : {1, 2, 3, 4, 6, 8, 12, 16}) {
      offer(plan, smaller(choice, most));
      if (choice >= most) break;
    }
  }

  [[nodiscard]] Plan best() const {
    if (!best_)
      fail(FOURGE_UNSUPPORTED, "x has ", args_.x.rows, " rows and w has ", args_.w.rows,
           ", which is too large a result for one call");
    Plan plan = *best_;
    plan.prefetch_steps = prefetch_steps_for(device_, plan, args_.w);
    plan.workspace = layout_for(plan, args_.w);
    return plan;
  }

 private:
  void offer(Plan& plan, int splits) {
    set_splits(device_, args_.w, splits, plan);
    const float time = estimate_microseconds(device_, plan, args_.w);
    if (!best_ || time < best_time_) best_ = plan, best_time_ = time;
  }

  const Device& device_;
  const fourge_linear_args& args_;
  std::optional<Plan> best_;
  float best_time_ = 0;
};

// "name" or "name:splits".
Plan forced_plan(const Device& device, const fourge_linear_args& args) {
  const std::string_view text = args.config;
  const std::string_view name = text.substr(0, text.find(':'));
  int splits = 0;
  if (name.size() < text.size()) {
    const char* end = text.data() + text.size();
    const bool parsed = std::from_chars(text.data() + name.size() + 1, end, splits).ptr == end;
    require(parsed && splits > 0, "config is '", text,
            "', but what follows the colon must be a positive number of splits");
  }
  Search search(device, args);
  for (int index = 0; index < static_cast<int>(kConfigs.size()); ++index) {
    const KernelConfig& config = kConfigs.at(index);
    if (name != config.name) continue;
    if (const char* why = obstacle(device, config, args))
      fail(FOURGE_UNSUPPORTED, "config is '", text, "', but ", why);
    search.consider(index, allows_fp8(config, args), splits);
  }
  return search.best();
}

}  // namespace

bool is_available(const Device& device, const KernelConfig& config) {
  return config.family != Family::kWgmma || device.hopper_kernels;
}

Plan plan_product(const Device& device, const fourge_linear_args& args) {
  if (args.config != nullptr) return forced_plan(device, args);
  Search search(device, args);
  for (int index = 0; index < static_cast<int>(kConfigs.size()); ++index) {
    const KernelConfig& config = kConfigs.at(index);
    if (obstacle(device, config, args) != nullptr) continue;
    search.consider(index, false, 0);
    if (allows_fp8(config, args)) search.consider(index, true, 0);
  }
  return search.best();
}

fourge_plan describe(const Plan& plan) {
  fourge_plan description{plan.workspace.bytes, ""};
  std::snprintf(description.kernel, sizeof(description.kernel), "%s:%d", kConfigs.at(plan.config).name,
                plan.splits);
  return description;
}

}  // namespace fourge::gpu
