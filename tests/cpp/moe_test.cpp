// The mixture of experts against its formula in fp64, one pair at a time.
#include <algorithm>
#include <numeric>
#include <optional>
#include <random>

#include "support.hpp"

namespace {

using Values = std::vector<double>;

struct Sizes {
  int tokens, slots, experts;
  int hidden = 96, inner = 64;
};

Tensor as_row(fourge_type plain, const Values& values) {
  Tensor row(plain, {1, std::ssize(values)});
  row.fill([&](int64_t, int64_t column) { return values[column]; });
  return row;
}

Values row_of(const Values& all, int64_t row, int64_t columns) {
  return {all.begin() + row * columns, all.begin() + (row + 1) * columns};
}

// One projection of every expert, and its formula.
struct Projection {
  Tensor w;
  std::optional<Tensor> bias{};
  std::vector<float> input_scales{};  // none, one, or one for each expert
  mutable Values weights{};           // decoded when first needed

  [[nodiscard]] fourge_experts described() const {
    return {w, bias ? fourge_tensor(*bias) : fourge_tensor{},
            input_scales.empty() ? nullptr : input_scales.data(),
            input_scales.size() > 1 ? FOURGE_PER_BATCH : FOURGE_PER_TENSOR};
  }

  [[nodiscard]] float input_scale(int expert) const {
    return input_scales.empty() ? 0 : input_scales[expert % input_scales.size()];
  }

  [[nodiscard]] Values apply(Values input, int expert, bool to_fp4) const {
    if (to_fp4) {
      input = quantized(as_row(FOURGE_FP32, input), {w.type, w.block}, FOURGE_PER_ROW, input_scale(expert))
                  .values();
    }
    if (weights.empty()) weights = w.values();
    Values sums(w.rows);
    for (int64_t n = 0; n < w.rows; ++n) {
      const double start = bias ? bias->at(expert % bias->batches, n) : 0;
      sums[n] = std::inner_product(input.begin(), input.end(),
                                   weights.begin() + (expert * w.rows + n) * w.columns, start);
    }
    return sums;
  }
};

// A call's operands, which a test may change before it asks for the result.
class Layer {
 public:
  Layer(const fourge_moe_args& options, Sizes sizes, Format format = kNvfp4)
      : args(options),
        x(gaussian(FOURGE_FP32, {sizes.tokens, sizes.hidden})),
        weights(gaussian(FOURGE_FP32, {sizes.tokens, sizes.slots})),
        up{random_weights(format, {(options.gate.enabled + 1L) * sizes.inner, sizes.hidden, sizes.experts})},
        down{random_weights(format, {sizes.hidden, sizes.inner, sizes.experts}, FOURGE_PER_BATCH)},
        ids(weights.rows * weights.columns) {
    std::mt19937 generator(sizes.tokens);
    for (int32_t& id : ids) id = static_cast<int32_t>(generator() % sizes.experts);
  }

  [[nodiscard]] Tensor blank_result() const { return {FOURGE_FP32, {weights.rows, down.w.rows}}; }

  Tensor run(const Tensor& out, const fourge_context& context = kCpu) {
    args.x = x;
    args.up = up.described();
    args.down = down.described();
    args.routing = routing();
    args.out = out;
    run_planned(fourge_moe_plan, fourge_moe, args, context);
    return out;
  }

  Values result() { return run(blank_result()).values(); }

  Values down_result(const Tensor& gate, const fourge_tensor& multiplier = {}) {
    const Tensor out = blank_result();
    const fourge_moe_down_args half{gate, multiplier,      down.described(), routing(),
                                    out,  args.activation, args.precision,   args.config};
    run_planned(fourge_moe_down_plan, fourge_moe_down, half);
    return out.values();
  }

  [[nodiscard]] Values expected() const {
    const Values tokens = x.values();
    const bool plain = x.global_scale == nullptr;
    const fourge_type hidden_type = plain ? x.type : FOURGE_BF16;
    return expected_sum(is_w4a4(), [&](int64_t pair) {
      Values input = row_of(tokens, pair / weights.columns, x.columns);
      if (args.weights_on_input != 0) {
        for (double& value : input) value *= weight(pair);
        if (plain && is_w4a4()) input = as_row(x.type, input).values();
      }
      return as_row(hidden_type, activated(up.apply(input, ids[pair], plain && is_w4a4()))).values();
    });
  }

  // The second half, from hidden(pair).
  [[nodiscard]] Values expected_sum(bool to_fp4, const std::function<Values(int64_t)>& hidden) const {
    Values sums(weights.rows * down.w.rows);
    for (int64_t pair = 0; pair < std::ssize(ids); ++pair) {
      if (ids[pair] == FOURGE_NO_EXPERT) continue;
      const Values term = down.apply(hidden(pair), ids[pair], to_fp4);
      const double factor = args.weights_on_input != 0 ? 1 : weight(pair);
      for (int64_t n = 0; n < down.w.rows; ++n)
        sums[pair / weights.columns * down.w.rows + n] += factor * term[n];
    }
    return sums;
  }

  [[nodiscard]] bool is_w4a4() const { return args.precision == FOURGE_PRECISION_W4A4; }

  fourge_moe_args args;
  Tensor x, weights;
  Projection up, down;
  std::vector<int32_t> ids;
  std::vector<int64_t> wide_ids;  // passed instead, if there are any

 private:
  fourge_routing routing() {
    return wide_ids.empty() ? fourge_routing{weights, ids.data(), 4}
                            : fourge_routing{weights, wide_ids.data(), 8};
  }

  [[nodiscard]] double weight(int64_t pair) const {
    return weights.at(pair / weights.columns, pair % weights.columns);
  }

  [[nodiscard]] Values activated(const Values& z) const {
    Values h(down.w.columns);
    for (int64_t i = 0; i < std::ssize(h); ++i) {
      h[i] = args.gate.enabled != 0 ? reference::gated(args.gate, args.activation, z, i)
                                    : reference::activate(args.activation, z[i]);
    }
    return h;
  }
};

class Moe : public KernelTest {
 protected:
  static fourge_moe_args options() {
    fourge_moe_args args = fourge_moe_defaults();
    args.config = std::get<0>(GetParam()).c_str();
    args.precision = precision();
    return args;
  }

  // In w4a8 the errors of gate, up and down add up.
  static void check(Layer& layer) {
    EXPECT_LT(relative_error(layer.result(), layer.expected()), 2 * bound());
  }
};

INSTANTIATE_TEST_SUITE_P(Cpu, Moe, KernelTest::all(), KernelTest::name);

TEST_P(Moe, MatchesTheFormulaAtEveryLoad) {
  for (const Format format : {kNvfp4, kMxfp4, kMxfp4By16}) {
    for (const Sizes sizes : {Sizes{1, 4, 9}, Sizes{7, 3, 5, 160, 96}, Sizes{40, 2, 3}}) {
      SCOPED_TRACE(testing::Message() << "type " << format.type << ", tokens " << sizes.tokens);
      Layer layer(options(), sizes, format);
      check(layer);
    }
  }
}

TEST_P(Moe, TakesTheMostExpertsAndSlots) {
  Layer layer(options(), {3, FOURGE_MOST_EXPERTS_PER_TOKEN, FOURGE_MOST_EXPERTS, 16, 16});
  layer.ids.front() = 0;
  layer.ids.back() = FOURGE_MOST_EXPERTS - 1;
  check(layer);
}

TEST_P(Moe, SendsEveryTokenToTheLastExpert) {
  // With 80 experts it expects few tokens for each.
  for (const int experts : {2, 80}) {
    Layer layer(options(), {144, 2, experts, 48, 16});
    std::ranges::fill(layer.ids, experts - 1);
    check(layer);
  }
}

TEST_P(Moe, SkipsAndCountsIdsOfEitherWidth) {
  Layer layer(options(), {3, 2, 4});
  layer.ids = {3, -1, -1, -1, 1, 1};
  layer.weights.set(0, 1, reference::kNan);
  layer.weights.set(1, 0, reference::kInfinity);
  std::array<int32_t, 4> counts = {10, 20, 30, 40};
  layer.args.expert_counts = counts.data();
  const Values found = layer.result();
  EXPECT_LT(relative_error(found, layer.expected()), 2 * bound());
  EXPECT_EQ(row_of(found, 1, 96), Values(96));

  layer.wide_ids.assign(layer.ids.begin(), layer.ids.end());
  EXPECT_EQ(layer.result(), found);
  EXPECT_EQ(counts, (std::array{10, 24, 30, 42}));
}

TEST_P(Moe, AppliesBiasesAndEveryKindOfGate) {
  for (const int interleave : {0, 1, 8, 64}) {
    Layer layer(options(), {6, 2, 3});
    layer.args.gate = {1, interleave, interleave == 8 ? 1 : 0, 1, 1.75F, 1};
    layer.up.bias = gaussian(FOURGE_BF16, {1, 128, 3}, Layout::kSpread);
    layer.down.bias = gaussian(FOURGE_FP32, {1, 96, interleave == 0 ? 1 : 3});
    check(layer);
  }
}

TEST_P(Moe, RunsUngatedExperts) {
  fourge_moe_args ungated = options();
  ungated.gate.enabled = 0;
  ungated.activation = FOURGE_RELU2;
  Layer layer(ungated, {6, 2, 3, 80, 48});
  layer.up.bias = gaussian(FOURGE_FP32, {1, 48, 3});
  check(layer);
}

TEST_P(Moe, RoundsTheHiddenValuesToTheTypeOfX) {
  for (const fourge_type type : {FOURGE_BF16, FOURGE_FP16}) {
    for (const int on_input : {0, 1}) {
      Layer layer(options(), {5, 2, 3});
      layer.x = gaussian(type, {5, 96}, Layout::kSpread);
      layer.weights = gaussian(type, {5, 2}, Layout::kColumnMajor);
      layer.up.bias = gaussian(type, {1, 128, 3});
      layer.down.bias = gaussian(type, {1, 96, 3});
      layer.args.weights_on_input = on_input;
      check(layer);
    }
  }
}

TEST_P(Moe, MultipliesAQuantizedXAsItStands) {
  for (const Format format : {kNvfp4, kMxfp8, kW4a8}) {
    for (const int on_input : {0, 1}) {
      Layer layer(options(), {5, 2, 3});
      layer.x = quantized(layer.x, format, FOURGE_PER_ROW);
      layer.args.weights_on_input = on_input;
      check(layer);
    }
  }
}

TEST_P(Moe, UsesStaticInputScales) {
  for (const Format format : {kNvfp4, kMxfp4}) {
    Layer layer(options(), {9, 2, 3}, format);
    layer.up.input_scales = {0.003F, 0, 0.011F};
    layer.down.input_scales = {0.007F};
    check(layer);
    std::swap(layer.up.input_scales, layer.down.input_scales);
    check(layer);
  }
}

TEST_P(Moe, AddsAResidualInPlaceAndRoundsOnce) {
  Layer layer(options(), {4, 3, 3, 272, 32});
  const Values sums = layer.result();
  const Tensor out = gaussian(FOURGE_BF16, {4, 272}, Layout::kSpread);
  const Tensor expected(FOURGE_BF16, {4, 272});
  expected.fill([&](int64_t t, int64_t n) { return static_cast<float>(out.at(t, n) + sums[t * 272 + n]); });
  layer.args.residual = out;
  EXPECT_EQ(layer.run(out).values(), expected.values());
}

TEST_P(Moe, HandlesEmptySizes) {
  for (const Sizes sizes : {Sizes{3, 0, 2}, Sizes{3, 2, 2, 32, 0}, Sizes{3, 2, 2, 0, 32}, Sizes{0, 2, 2}}) {
    Layer layer(options(), sizes);
    layer.down.bias = gaussian(FOURGE_FP32, {1, sizes.hidden, 2});
    EXPECT_LT(relative_error(layer.result(), layer.expected()), 1e-6);
  }
}

TEST_P(Moe, ATokenDependsOnNoOther) {
  for (const int experts : {2, 40}) {
    // Rows longer than a panel of weights, since the inner loops would sum those in different orders.
    Layer layer(options(), {30, 2, experts, 1056, 32});
    const int64_t token = 17;
    const Values before = row_of(layer.result(), token, 1056);
    for (const int32_t others : {layer.ids[2 * token], int32_t{FOURGE_NO_EXPERT}}) {
      for (int64_t t = 0; t < 30; ++t) {
        if (t == token) continue;
        layer.ids[2 * t] = layer.ids[2 * t + 1] = others;
        layer.x.set(t, t, t == 0 ? reference::kNan : 1e6);
      }
      const Values found = layer.result();
      EXPECT_EQ(row_of(found, token, 1056), before);
      const auto nans = std::ranges::count_if(found, [](double value) { return std::isnan(value); });
      EXPECT_EQ(nans, others == FOURGE_NO_EXPERT ? 0 : 1056);
    }
  }
}

TEST_P(Moe, GivesTheSameBitsOnAnyNumberOfThreads) {
  for (const int tokens : {2, 100}) {
    Layer layer(options(), {tokens, 4, 4, 512, 128});
    const auto bytes = [&](const fourge_context& context) {
      return layer.run(layer.blank_result(), context).storage.copy();
    };
    EXPECT_EQ(bytes(context_with(5, thread_for_each)), bytes(context_with(1, nullptr)));
  }
}

TEST_P(Moe, WorkspaceDoesNotGrowWithTheExperts) {
  const auto bytes_for = [](int experts) {
    Layer layer(options(), {20, 2, experts, 32, 32});
    const Tensor out = layer.run(layer.blank_result());
    fourge_plan plan{};
    EXPECT_OK(fourge_moe_plan(&kCpu, &layer.args, &plan));
    EXPECT_STREQ(plan.kernel, layer.args.config);
    return plan.workspace_bytes;
  };
  EXPECT_EQ(bytes_for(200), bytes_for(2));
}

TEST_P(Moe, DownActivatesGateAndUp) {
  for (const int tokens : {1, 30}) {
    Layer layer(options(), {tokens, 3, 4, 48, 288});
    layer.ids[1] = FOURGE_NO_EXPERT;
    layer.args.activation = FOURGE_RELU2;
    layer.down.input_scales = {0.01F, 0.02F, 0, 0.03F};
    const Tensor gate = gaussian(FOURGE_BF16, {3, 288, tokens}, Layout::kSpread);
    const Tensor up(FOURGE_BF16, {3, 288, tokens});
    up.fill([&](int64_t row, int64_t column) { return gate.at(row, 287 - column); });
    const Tensor h(FOURGE_BF16, {3L * tokens, 288});
    h.fill([&](int64_t row, int64_t column) {
      return reference::activate(FOURGE_RELU2, gate.at(row, column)) * up.at(row, column);
    });
    const Values hidden = h.values();
    const Values found = layer.down_result(gate, up);
    const Values expected =
        layer.expected_sum(layer.is_w4a4(), [&](int64_t pair) { return row_of(hidden, pair, 288); });
    EXPECT_LT(relative_error(found, expected), bound());
    EXPECT_EQ(layer.down_result(h), found);
  }
}

TEST_P(Moe, DownScalesAQuantizedOperand) {
  for (const Format format : {kNvfp4, kW4a8}) {
    Layer layer(options(), {4, 3, 3});
    layer.down.input_scales = {0.5F, 3, 7};
    const Tensor h = quantized(gaussian(FOURGE_FP32, {12, 64}), format, FOURGE_PER_ROW);
    const Values hidden = h.values();
    const Values expected = layer.expected_sum(false, [&](int64_t pair) {
      Values row = row_of(hidden, pair, 64);
      for (double& value : row) value *= layer.down.input_scale(layer.ids[pair]);
      return row;
    });
    EXPECT_LT(relative_error(layer.down_result(h), expected), 1e-4);
  }
}

}  // namespace
