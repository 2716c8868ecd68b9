#include "cuda/moe/plan.hpp"

#include <cmath>
#include <cstdio>
#include <optional>

#include "common/error.hpp"
#include "cuda/forced_config.hpp"
#include "cuda/moe/cost.hpp"
#include "cuda/plan.hpp"
#include "cuda/product.hpp"

namespace fourge::gpu {
namespace {

constexpr int kFirstPairsConfig = 2;

const char* obstacle(const Device& device, const KernelConfig& config, const MoeCall& call) {
  if (!is_available(device, config)) return "this device does not have it";
  if (config.family == Family::kGeneral) return nullptr;
  const auto fits = [](const fourge_tensor& w) { return w.rows > 0 && w.columns > 0 && has_aligned_codes(w); };
  if (top_k(call.routing) == 0 || !fits(call.down.w) || (!call.is_down_only() && !fits(call.up.w)))
    return "it needs slots, widths that are positive multiples of 32, and codes and scales aligned to 16 bytes";
  if (config.family == Family::kPairs) return nullptr;
  if (call.x.type == FOURGE_FP32 && call.precision == FOURGE_PRECISION_W4A16) return "it does not take fp32 inputs in w4a16";
  if (call.gate.enabled != 0 && call.gate.interleave == 0 && call.up.w.rows % 128 != 0)
    return "it needs each half of a gate to be a multiple of 64 rows";
  return nullptr;
}

// `ordered`: the launch before can leave the columns in the order that this product reads.
Projection grouped_projection(int config, const ExpertInput& input, bool eight_bit, bool ordered) {
  Projection plan{};
  plan.config = config;
  plan.operand = sixteen_bit_type(input);
  const bool general = kMoeConfigs.at(config).family == Family::kGeneral;
  plan.scatters = input.x_rows != RowsBy::kPlace && kMoeConfigs.at(config).tokens > sm90::kMostGathered;
  if (eight_bit && (is_plain(input.x.type) || input.x.type == FOURGE_W4A8)) {
    plan.operand = FOURGE_W4A8;
    plan.form = is_plain(input.x.type) || input.scaled || plan.scatters ? OperandForm::kW4a8 : OperandForm::kAsGiven;
  } else if (can_copy(input) && (general || ordered)) {
    plan.form = OperandForm::kAsGiven;
  } else {
    plan.form = splits(input) ? OperandForm::kSplit : general ? OperandForm::kNatural : OperandForm::kPaired;
  }
  return plan;
}

// Nothing if a block cannot hold its tokens.
std::optional<Projection> pair_projection(const Device& device, int config, const ExpertInput& input, int slots, int wanted) {
  const auto steps = static_cast<int>(ceil_div(input.x.columns, sm80::kStep));
  const int slots_at_once = ceil_div(slots, ceil_div(slots, sm80::kMostWarps));
  Projection plan{};
  plan.config = config;
  plan.operand = sixteen_bit_type(input);
  plan.splits = smaller(smaller(wanted, steps), sm80::kMostWarps / slots_at_once);
  plan.warps = plan.splits * slots_at_once;
  const int64_t held = can_copy(input) ? 0 : int64_t{ceil_div(steps, plan.splits)} * sm80::kTokenBytes * (splits(input) ? 2 : 1);
  if (plan.warps * (sm80::team_bytes(sm80::holding_token(kMoeConfigs.at(config), held > 0)) + held) + sm80::kTableBytes > device.shared_bytes) return {};
  plan.held_bytes = static_cast<int>(held);
  return plan;
}

void lay_out(const MoeCall& call, MoePlan& plan) {
  const int64_t pairs = pair_count(call.routing);
  const auto bytes_of = [&](fourge_type type, int64_t columns) {
    return pairs * pair_rows(call, type, columns, nullptr).row_stride * element_bytes(type);
  };
  Workspace space;
  if (!call.is_down_only()) plan.hidden_at = space.reserve(bytes_of(call.hidden_type(), call.down.w.columns));
  if (plan.family() != Family::kPairs) {
    const auto reserve_operand = [&](Projection& projection, const ExpertInput& input) {
      if (projection.form == OperandForm::kAsGiven) return;
      const int64_t rows = operand_rows(input, projection);
      const int64_t columns = input.x.columns;
      projection.operand_at = space.reserve(rows * (projection.form == OperandForm::kW4a8 ? W4a8::row_bytes(columns) : 2 * columns));
      projection.scales_at = space.reserve(rows * 4);
    };
    if (!call.is_down_only()) reserve_operand(plan.first, first_input(call));
    reserve_operand(plan.second, second_input(call, plan.family(), nullptr));
    plan.places_at = space.reserve(pairs * 4);
    plan.pairs_at = space.reserve(pairs * 4);
    plan.tokens_at = space.reserve(pairs * 4);
    plan.weights_at = space.reserve(pairs * 4);
    plan.tiles_at = space.reserve(int64_t{plan.most_tiles} * 16);
    plan.terms_at = space.reserve(bytes_of(call.out.type, call.out.columns));
  }
  plan.workspace_bytes = space.bytes;
}

class Search {
 public:
  Search(const Device& device, const MoeCall& call) : device_(device), call_(call) {}

  void consider(int config, const ForcedConfig& forced) {
    const Family family = kMoeConfigs.at(config).family;
    if (family == Family::kPairs) return consider_pairs(config, forced);
    const bool may_round = family == Family::kGrouped && call_.precision == FOURGE_PRECISION_W4A8;
    const bool must_round = may_round && (call_.config != nullptr || call_.x.type == FOURGE_FP32);
    if (may_round) consider_groups(config, true);
    if (!must_round) consider_groups(config, false);
  }

  [[nodiscard]] MoePlan best() const {
    if (!best_) fail(FOURGE_UNSUPPORTED, "x is too wide, or has too many rows, for config '", call_.config != nullptr ? call_.config : "general", "'");
    MoePlan plan = *best_;
    lay_out(call_, plan);
    return plan;
  }

 private:
  void consider_pairs(int config, const ForcedConfig& forced) {
    MoePlan plan{};
    const int pairs = pair_count(call_.routing);
    const auto best_of = [&](int own_config, const ExpertInput& input, int slots, int given, Projection& best) {
      float best_time = INFINITY;
      for (const int wanted : {1, 2, 3, 4, 6, 8}) {
        auto projection = pair_projection(device_, own_config, input, slots, given > 0 ? given : wanted);
        if (!projection || !fits_grid(pairs, input.experts.w, kMoeConfigs.at(own_config))) continue;
        const float time = estimate_pairs(device_, *projection, input, pairs / slots);
        if (time < best_time) best = *projection, best_time = time;
      }
      return best_time;
    };
    const float first = call_.is_down_only() ? 0 : best_of(kFirstPairsConfig, first_input(call_), 1, forced.numbers[0], plan.first);
    const float second = best_of(config, second_input(call_, Family::kPairs, nullptr), top_k(call_.routing), forced.numbers[1], plan.second);
    const auto cap = [&](Projection& p, int64_t blocks, const char* name) {
      const int mode = knob(name, 1);
      if (mode > 0) p.least_shared_bytes = (device_.shared_bytes + 1024) / (ceil_div(blocks, device_.sms) * mode + 1) - 1024 + 128;
    };
    cap(plan.first, pairs * round_up(call_.up.w.rows, 256) / 32, "K1");
    cap(plan.second, token_count(call_.routing) * round_up(call_.down.w.rows, 128) / kMoeConfigs.at(config).rows, "K2");
    offer(plan, first + second);
  }

  void consider_groups(int index, bool eight_bit) {
    const KernelConfig& config = kMoeConfigs.at(index);
    const ExpertInput hidden = second_input(call_, config.family, nullptr);
    MoePlan plan{};
    if (!call_.is_down_only()) plan.first = grouped_projection(index, first_input(call_), eight_bit, false);
    plan.second = grouped_projection(index, hidden, eight_bit, !call_.is_down_only());
    const int pairs = pair_count(call_.routing);
    const int experts = smaller(static_cast<int>(call_.down.w.batches), pairs);
    plan.tile_tokens = config.tokens / (splits(hidden) && config.family == Family::kGeneral ? 2 : 1);
    plan.granule = config.family == Family::kGrouped ? sm90::granule_of(config.tokens) : plan.tile_tokens;
    plan.most_tiles = experts + (pairs - experts) / plan.tile_tokens + 1;
    if (fits_grid(plan.most_tiles, call_.up.w, config) && fits_grid(plan.most_tiles, call_.down.w, config))
      offer(plan, estimate_groups(device_, plan, call_));
  }

  static bool fits_grid(int64_t token_tiles, const fourge_tensor& w, const KernelConfig& config) {
    return token_tiles * (round_up(w.rows, 256) / config.rows) < int64_t{1} << 30;
  }

  void offer(const MoePlan& plan, float time) {
    if (time < best_time_) best_ = plan, best_time_ = time;
  }

  const Device& device_;
  const MoeCall& call_;
  std::optional<MoePlan> best_;
  float best_time_ = INFINITY;
};

}  // namespace

MoePlan plan_moe(const Device& device, const MoeCall& call) {
  const ForcedConfig forced = call.config != nullptr ? parse_config(call.config, 2) : ForcedConfig{};
  Search search(device, call);
  for (int index = 0; index < static_cast<int>(kMoeConfigs.size()); ++index) {
    const KernelConfig& config = kMoeConfigs.at(index);
    if (call.config != nullptr && forced.name != config.name) continue;
    const char* why = obstacle(device, config, call);
    if (why != nullptr && call.config != nullptr) fail(FOURGE_UNSUPPORTED, "config is '", call.config, "', but ", why);
    if (why == nullptr) search.consider(index, forced);
  }
  return search.best();
}

fourge_plan describe(const MoePlan& plan) {
  fourge_plan description{plan.workspace_bytes, ""};
  const char* name = kMoeConfigs.at(plan.second.config).name;
  if (plan.family() == Family::kPairs) {
    std::snprintf(description.kernel, sizeof(description.kernel), "%s:%d:%d", name, larger(plan.first.splits, 1), plan.second.splits);
  } else {
    std::snprintf(description.kernel, sizeof(description.kernel), "%s", name);
  }
  return description;
}

}  // namespace fourge::gpu
