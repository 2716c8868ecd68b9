#include "torch/operand.hpp"

namespace fourge::binding {
namespace {

constexpr std::array<Choice<fourge_activation>, 5> kActivations = {{{"gelu_tanh", FOURGE_GELU_TANH},
                                                                    {"gelu", FOURGE_GELU},
                                                                    {"silu", FOURGE_SILU},
                                                                    {"relu", FOURGE_RELU},
                                                                    {"relu2", FOURGE_RELU2}}};

constexpr std::array<Choice<fourge_precision>, 3> kPrecisions = {
    {{"w4a16", FOURGE_PRECISION_W4A16}, {"w4a8", FOURGE_PRECISION_W4A8}, {"w4a4", FOURGE_PRECISION_W4A4}}};

// [N], or [E, N] for a stack.
fourge_tensor describe_bias(const Call& call, const Tensor& tensor, bool stacked) {
  require(tensor.dim() == 1 || (stacked && tensor.dim() == 2), "bias is ", Shape{sizes_of(tensor)},
          ", but must be [N]", stacked ? " or [E, N]" : "");
  fourge_tensor bias = Operand("bias", tensor).describe(call, false);
  bias.batches = bias.rows;
  bias.batch_stride = bias.row_stride;
  bias.rows = 1;
  return bias;
}

void plan_and_run(Call& call, const fourge_linear_args& args) {
  fourge_plan plan;
  const fourge_status status = fourge_linear_plan(call.context(), &args, &plan);
  // A forced config that cannot take the call is the caller's mistake.
  check(status == FOURGE_UNSUPPORTED && args.config != nullptr ? FOURGE_INVALID_ARGUMENT : status);
  call.reserve_workspace(plan.workspace_bytes);
  check(fourge_linear(call.context(), &args));
}

struct Linear {
  static constexpr const char* kName = "linear";
  static constexpr const char* kSchema =
      "linear(" FOURGE_OPERAND("x") ", " FOURGE_OPERAND("w") ", Tensor? bias, str? activation, float alpha, "
      "str precision, Tensor? input_scale, ScalarType? out_dtype, str? config) -> Tensor";

  static void run(Stack& stack) {
    Operand x("x", stack);
    Operand w("w", stack);
    const auto bias = stack.take<std::optional<Tensor>>();
    const auto activation = stack.take<std::optional<std::string>>();
    const auto alpha = stack.take<double>();
    const auto precision = stack.take<std::string>();
    const auto input_scale = stack.take<std::optional<Tensor>>();
    const auto out_dtype = stack.take<std::optional<Dtype>>();
    const auto config = stack.take<std::optional<std::string>>();

    Call call("x", x.data());
    const bool stacked = w.is_quantized_stack();
    if (!stacked && w.data().dim() != 2) {
      fail(FOURGE_INVALID_ARGUMENT, "w is ", Shape{w.sizes()},
           ", but must be a matrix, or a stack quantized with stacked=True");
    }
    fourge_linear_args args = fourge_linear_defaults();
    args.x = x.describe(call, stacked);
    args.w = w.describe(call, stacked);
    if (bias) args.bias = describe_bias(call, *bias, stacked);
    if (activation) args.activation = choose("activation", *activation, kActivations);
    args.alpha = static_cast<float>(alpha);
    args.precision = choose("precision", precision, kPrecisions);
    args.input_scale = optional_scalar(call, "input_scale", input_scale);
    if (config) args.config = config->c_str();

    Sizes sizes = x.sizes();
    sizes.back() = args.w.rows;
    const Dtype usual_dtype = x.is_quantized() ? aoti_torch_dtype_bfloat16() : dtype_of(x.data());
    Operand out = Operand::allocate(call, "out_dtype", sizes, out_dtype.value_or(usual_dtype));
    args.out = out.describe(call, stacked);
    plan_and_run(call, args);
    stack.give(out.data());
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fourge, library) { library.def(Linear::kSchema); }
STABLE_TORCH_LIBRARY_IMPL(fourge, CompositeExplicitAutograd, library) {
  library.impl("linear", boxed<Linear>);
}

}  // namespace fourge::binding
