// What only a caller of the C API can get wrong about experts and routers, and what only it can ask for.
#include <cstring>

#include "support.hpp"

namespace {

constexpr size_t kWorkspaceBytes = 1 << 16;

template <class Enum>
void put_number(Enum& field, int number) {
  std::memcpy(&field, &number, sizeof(field));
}

template <class T>
void misalign(T*& pointer) {
  pointer = reinterpret_cast<T*>(reinterpret_cast<char*>(const_cast<std::remove_const_t<T>*>(pointer)) + 1);
}

void expect_refusal(fourge_status status, const std::string& words, const Tensor& out) {
  EXPECT_EQ(status, FOURGE_INVALID_ARGUMENT) << words;
  EXPECT_NE(std::string(fourge_last_error()).find(words), std::string::npos)
      << "'" << fourge_last_error() << "' lacks '" << words << "'";
  EXPECT_EQ(out.storage.copy(), std::vector<uint8_t>(out.storage.bytes().size(), 0xFF)) << words;
}

// Three tokens, each with two slots among four experts. Every value is 1.
class ExpertArguments : public testing::Test {
 protected:
  ExpertArguments() {
    moe.x = x;
    moe.up.w = up;
    moe.down.w = moe_down.down.w = down;
    moe.routing = moe_down.routing = {weights, ids.data(), sizeof(int64_t)};
    moe.out = moe_down.out = out;
    moe.activation = moe_down.activation = FOURGE_RELU;
    moe.expert_counts = counts.data();
    moe_down.gate = moe_down.up = gate;
  }

  void expect_moe_refuses(const std::string& words, const std::function<void(fourge_moe_args&)>& spoil) {
    fourge_moe_args bad = moe;
    spoil(bad);
    expect_refusal(fourge_moe(&context, &bad), "moe: " + words, out);
    EXPECT_EQ(counts, (std::array<int32_t, 4>{}));
  }

  void expect_down_refuses(const std::string& words,
                           const std::function<void(fourge_moe_down_args&)>& spoil) {
    fourge_moe_down_args bad = moe_down;
    spoil(bad);
    expect_refusal(fourge_moe_down(&context, &bad), "moe_down: " + words, out);
  }

  void expect_moe_works() {
    EXPECT_OK(fourge_moe(&context, &moe));
    EXPECT_EQ(out.values(), std::vector<double>(24, 2 * 32 * 64 * 64));
  }

  const Tensor x = constant(FOURGE_BF16, {3, 64}, 1);
  const Tensor gate = constant(FOURGE_BF16, {2, 32, 3}, 1);
  const Tensor up = uniform_weights(kNvfp4, {64, 64, 4}, 0x22, 0x38);
  const Tensor down = uniform_weights(kNvfp4, {8, 32, 4}, 0x22, 0x38);
  const Tensor weights = constant(FOURGE_FP32, {3, 2}, 1);
  const Tensor out{FOURGE_FP32, {3, 8}};
  const Buffer workspace{kWorkspaceBytes, FOURGE_WORKSPACE_ALIGNMENT};
  std::array<int64_t, 6> ids = {0, 1, 3, 3, 1, 3};
  std::array<int32_t, 4> counts{};
  fourge_context context{FOURGE_CPU, 0, nullptr, workspace.data(), kWorkspaceBytes, nullptr};
  fourge_moe_args moe = fourge_moe_defaults();
  fourge_moe_down_args moe_down = fourge_moe_down_defaults();
};

TEST_F(ExpertArguments, Pointers) {
  static constexpr std::array<float, 2> kScales = {1, 1};
  expect_refusal(fourge_moe(nullptr, &moe), "moe: context is NULL", out);
  expect_refusal(fourge_moe(&context, nullptr), "moe: args is NULL", out);
  expect_refusal(fourge_moe_plan(&context, &moe, nullptr), "moe: plan is NULL", out);
  expect_refusal(fourge_moe_down(&context, nullptr), "moe_down: args is NULL", out);
  expect_moe_refuses("x.data is NULL", [](auto& a) { a.x.data = nullptr; });
  expect_moe_refuses("gate_up.scales is NULL", [](auto& a) { a.up.w.scales = nullptr; });
  expect_moe_refuses("expert_ids is NULL", [](auto& a) { a.routing.ids = nullptr; });
  expect_moe_refuses("expert_ids is 0x", [](auto& a) { misalign(a.routing.ids); });
  expect_moe_refuses("expert_counts is 0x", [](auto& a) { misalign(a.expert_counts); });
  expect_moe_refuses("down_input_scale is 0x",
                     [](auto& a) { misalign(a.down.input_scale = kScales.data()); });
  expect_moe_refuses("out is at the address of x", [](auto& a) { a.out.data = a.x.data; });
  expect_down_refuses("out is at the address of gate", [](auto& a) { a.out.data = a.gate.data; });
  expect_moe_works();
}

TEST_F(ExpertArguments, ShapesAndOptions) {
  static constexpr float kScale = 1;
  expect_moe_refuses("gate_up.type is 0", [](auto& a) { a.up.w = {}; });
  expect_moe_refuses("x is [3, 1, 64], but must be one matrix",
                     [](auto& a) { std::swap(a.x.batches, a.x.rows); });
  expect_moe_refuses("out is [3, 7], but", [](auto& a) { a.out.columns = 7; });
  expect_moe_refuses("out is fp8, but must be", [](auto& a) { a.out.type = FOURGE_FP8; });
  expect_moe_refuses("residual is [3, 64], but the result is [3, 8]", [](auto& a) { a.residual = a.x; });
  expect_moe_refuses("id_bytes is 2", [](auto& a) { a.routing.id_bytes = 2; });
  expect_moe_refuses("expert_weights is [536870912, 2], but there must be fewer than 2^30",
                     [](auto& a) { a.routing.weights.rows = 1 << 29; });
  expect_moe_refuses("activation is 6", [](auto& a) { put_number(a.activation, 6); });
  expect_moe_refuses("precision is -1", [](auto& a) { put_number(a.precision, -1); });
  expect_moe_refuses("the input_scope of down is 2", [](auto& a) {
    a.down = {a.down.w, {}, &kScale, FOURGE_PER_ROW};
  });
  expect_down_refuses("activation is 99", [](auto& a) { put_number(a.activation, 99); });
  expect_down_refuses("gate is [2, 3, 32], but must have a row for each",
                      [](auto& a) { std::swap(a.gate.batches, a.gate.rows); });
  expect_down_refuses("up is [2, 2, 32], but gate is [3, 2, 32]", [](auto& a) { a.up.batches = 2; });
  expect_moe_works();
}

TEST_F(ExpertArguments, Workspace) {
  fourge_plan plan{};
  EXPECT_OK(fourge_moe_plan(&context, &moe, &plan));
  context.workspace_bytes = plan.workspace_bytes - 1;
  expect_moe_refuses("workspace has", [](auto&) {});
  context.workspace_bytes = plan.workspace_bytes;
  misalign(context.workspace);
  expect_moe_refuses("workspace is 0x", [](auto&) {});
}

TEST_F(ExpertArguments, APlanReadsNoIdAndARunChecksThemFirst) {
  ids.back() = 4;
  fourge_plan plan{};
  EXPECT_OK(fourge_moe_plan(&context, &moe, &plan));
  EXPECT_OK(fourge_moe_down_plan(&context, &moe_down, &plan));
  expect_moe_refuses("expert_ids is 4 at token 2, slot 1", [](auto&) {});
  expect_down_refuses("expert_ids is 4 at token 2, slot 1", [](auto&) {});
  EXPECT_EQ(workspace.copy(), std::vector<uint8_t>(kWorkspaceBytes, 0xFF));
}

TEST_F(ExpertArguments, UnusedFieldsMayHoldAnything) {
  put_number(moe.up.input_scope, 77);
  expect_moe_works();
  moe.gate = {.enabled = 0, .interleave = 3, .up_first = 1, .clamp = -1, .alpha = NAN, .up_offset = 5};
  const Tensor ungated = uniform_weights(kNvfp4, {32, 64, 4}, 0x22, 0x38);
  moe.up.w = ungated;
  moe.activation = FOURGE_SILU;
  EXPECT_OK(fourge_moe(&context, &moe));
  EXPECT_EQ(out.values(), std::vector<double>(24, 2 * 32 * 64));
}

TEST_F(ExpertArguments, NoTokensNeedNoMemory) {
  moe.x = fourge_matrix(FOURGE_BF16, 0, 64, nullptr);
  moe.routing = {fourge_matrix(FOURGE_FP32, 0, 2, nullptr), nullptr, sizeof(int32_t)};
  moe.out = fourge_matrix(FOURGE_FP32, 0, 8, nullptr);
  fourge_plan plan{};
  EXPECT_OK(fourge_moe_plan(&kCpu, &moe, &plan));
  EXPECT_STREQ(plan.kernel, "none");
  EXPECT_OK(fourge_moe(&kCpu, &moe));
}

TEST(ExpertConfigs, EndWithNull) {
  EXPECT_NE(fourge_moe_config(FOURGE_CPU, 0), nullptr);
  EXPECT_EQ(fourge_moe_config(FOURGE_CPU, -1), nullptr);
  EXPECT_EQ(fourge_moe_config(FOURGE_CPU, 100), nullptr);
  EXPECT_EQ(fourge_moe_config(-2, 0), nullptr);
}

class RouteArguments : public testing::Test {
 protected:
  RouteArguments() {
    logits.fill([](int64_t token, int64_t expert) { return expert == token || expert == 3 ? 1 : 0; });
    args.logits = logits;
    args.out = {weights, ids.data(), sizeof(int64_t)};
    args.renormalize = 1;
  }

  void expect_refuses(const std::string& words, const std::function<void(fourge_route_args&)>& spoil) {
    fourge_route_args bad = args;
    spoil(bad);
    expect_refusal(fourge_route(&kCpu, &bad), "route: " + words, weights);
    EXPECT_EQ(ids, (std::array<int64_t, 6>{}));
  }

  const Tensor logits{FOURGE_FP16, {3, 4}};
  const Tensor weights{FOURGE_BF16, {3, 2}, Layout::kColumnMajor};
  std::array<int64_t, 6> ids{};
  fourge_route_args args = fourge_route_defaults();
};

TEST_F(RouteArguments, WideIdsAndWeightsOfAnyTypeAndLayout) {
  ids.fill(-1);
  EXPECT_OK(fourge_route(&kCpu, &args));
  EXPECT_EQ(ids, (std::array<int64_t, 6>{0, 3, 1, 3, 2, 3}));
  EXPECT_EQ(weights.values(), std::vector<double>(6, 0.5));
}

TEST_F(RouteArguments, Refusals) {
  expect_refusal(fourge_route(&kCpu, nullptr), "route: args is NULL", weights);
  expect_refuses("logits.data is NULL", [](auto& a) { a.logits.data = nullptr; });
  expect_refuses("expert_ids is NULL", [](auto& a) { a.out.ids = nullptr; });
  expect_refuses("expert_weights is [3, 2], but logits is [2, 4]", [](auto& a) { a.logits.rows = 2; });
  expect_refuses("expert_weights is [3, 2] with strides", [](auto& a) { a.out.weights.row_stride = 0; });
  expect_refuses("expert_weights is at the address of logits",
                 [](auto& a) { a.out.weights.data = a.logits.data; });
  expect_refuses("scoring is 2", [](auto& a) { put_number(a.scoring, 2); });
  expect_refuses("top_groups is 0", [](auto& a) { a.top_groups = 0; });
}

}  // namespace
