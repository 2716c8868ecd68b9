#include <algorithm>
#include <string_view>
#include <utility>

#include "ops/checks.hpp"
#include "ops/entry.hpp"

namespace fourge {
namespace {

void check_operands(const fourge_linear_args& args) {
  const fourge_tensor& x = args.x;
  const fourge_tensor& w = args.w;
  const fourge_tensor& out = args.out;
  check_tensor("x", x);
  check_fp4_type("w", w);
  check_tensor("w", w);
  require(x.columns == w.columns, "x has ", x.columns, " columns, but w is ", Shape{w});
  require(x.batches == w.batches, "x is ", Shape{x}, ", but w is ", Shape{w}, "; they need as many batches");
  check_plain_output("out", out);
  require(out.batches == x.batches && out.rows == x.rows && out.columns == w.rows, "out is ", Shape{out},
          ", but x is ", Shape{x}, " and w is ", Shape{w});
}

void check_bias(const fourge_tensor& bias, const fourge_tensor& w) {
  if (number_in(bias.type) == FOURGE_NONE) return;
  check_plain("bias", bias);
  require(bias.columns == w.rows, "bias has ", bias.columns, " values, but w is ", Shape{w});
  require(bias.rows == 1 && (bias.batches == 1 || bias.batches == w.batches), "bias is ", Shape{bias},
          ", but must be one row, or one for each matrix of w, which is ", Shape{w});
}

void check_options(const fourge_context& context, const fourge_linear_args& args) {
  const int activation = number_in(args.activation);
  const int precision = number_in(args.precision);
  require(activation >= FOURGE_IDENTITY && activation <= FOURGE_RELU2, "activation is ", activation,
          ", which is not a fourge_activation");
  require(precision >= FOURGE_PRECISION_W4A16 && precision <= FOURGE_PRECISION_W4A4, "precision is ",
          precision, ", which is not a fourge_precision");
  require(is_finite(args.alpha), "alpha is ", args.alpha, ", but must be finite");
  if (args.input_scale != nullptr && context.device == FOURGE_CPU) {
    const float scale = *args.input_scale;
    require(is_finite(scale) && scale >= 0, "input_scale is ", scale,
            ", but must be finite and not negative");
  }
}

// What follows a colon is the back end's to read.
void check_config(std::string_view config, std::span<const char* const> known) {
  if (std::find(known.begin(), known.end(), config.substr(0, config.find(':'))) != known.end()) return;
  std::string names;
  for (const char* name : known) names.append(names.empty() ? "" : ", ").append(name);
  fail(FOURGE_INVALID_ARGUMENT, "config is '", config, "', but this device has ", names);
}

fourge_plan checked_plan(const fourge_context* context, const fourge_linear_args* args) {
  const Backend& backend = backend_of(context);
  check_operands(required(args, "args"));
  check_bias(args->bias, args->w);
  check_options(*context, *args);
  if (args->config != nullptr) check_config(args->config, backend.linear_configs(context->device));
  return is_empty(args->out) ? fourge_plan{0, "none"} : backend.plan_linear(*context, *args);
}

void check_workspace(const fourge_context& context, size_t needed) {
  if (needed == 0) return;
  require(context.workspace_bytes >= needed, "workspace has ", context.workspace_bytes,
          " bytes, but this call needs ", needed);
  require(context.workspace != nullptr &&
              reinterpret_cast<uintptr_t>(context.workspace) % FOURGE_WORKSPACE_ALIGNMENT == 0,
          "workspace is ", context.workspace, ", but must be memory aligned to ", FOURGE_WORKSPACE_ALIGNMENT,
          " bytes");
}

}  // namespace
}  // namespace fourge

using namespace fourge;

fourge_linear_args fourge_linear_defaults() {
  fourge_linear_args args{};
  args.alpha = 1;
  return args;
}

fourge_status fourge_linear_plan(const fourge_context* context, const fourge_linear_args* args,
                                 fourge_plan* plan) {
  return guarded("linear", [&] { required(plan, "plan") = checked_plan(context, args); });
}

fourge_status fourge_linear(const fourge_context* context, const fourge_linear_args* args) {
  return guarded("linear", [&] {
    const fourge_plan plan = checked_plan(context, args);
    check_workspace(*context, plan.workspace_bytes);
    if (!is_empty(args->out)) backend_of(context).linear(*context, *args);
  });
}

const char* fourge_linear_config(int32_t device, int32_t index) {
  const char* name = nullptr;
  guarded("linear_config", [&] {
    const auto names = backend_of(device).linear_configs(device);
    if (index >= 0 && std::cmp_less(index, names.size())) name = names[index];
  });
  return name;
}
