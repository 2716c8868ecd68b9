#include "torch/broadcast.hpp"
#include "torch/result.hpp"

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
fourge_tensor describe_bias(Call& call, const Operand& operand, bool stacked) {
  const Tensor& tensor = operand.data();
  require(tensor.dim() == 1 || (stacked && tensor.dim() == 2), "bias is ", Shape{sizes_of(tensor)},
          ", but must be [N]", stacked ? " or [E, N]" : "");
  fourge_tensor bias = operand.describe(call, false);
  bias.batches = bias.rows;
  bias.batch_stride = bias.row_stride;
  bias.rows = 1;
  return bias;
}

#define FOURGE_PRODUCT \
  FOURGE_OPERAND("x") ", " FOURGE_OPERAND("w") ", Tensor? bias, str? activation, float alpha, " \
  "str precision, Tensor? input_scale, ScalarType? out_dtype, str? config"

// What every product takes, in the order of FOURGE_PRODUCT.
struct Product {
  explicit Product(Stack& stack)
      : x("x", stack),
        w("w", stack),
        bias("bias", stack.take<OptionalTensor>()),
        activation(stack.take<std::optional<std::string>>()),
        alpha(stack.take<double>()),
        precision(stack.take<std::string>()),
        input_scale(stack.take<OptionalTensor>()),
        out_dtype(stack.take<std::optional<Dtype>>()),
        config(stack.take<std::optional<std::string>>()),
        stacked(w.is_quantized() ? w.is_quantized_stack() : w.data().dim() == 3) {}

  [[nodiscard]] fourge_linear_args describe(Call& call) const {
    if (!stacked && w.data().dim() != 2) {
      fail(FOURGE_INVALID_ARGUMENT, "w is ", Shape{w.sizes()}, ", but must be a matrix, or a stack",
           w.is_quantized() ? " quantized with stacked=True" : "");
    }
    fourge_linear_args args = fourge_linear_defaults();
    args.x = x.describe(call, stacked);
    args.w = w.describe(call, stacked);
    if (bias.is_given()) args.bias = describe_bias(call, bias, stacked);
    if (activation) args.activation = choose("activation", *activation, kActivations);
    args.alpha = static_cast<float>(alpha);
    args.precision = choose("precision", precision, kPrecisions);
    if (input_scale) {
      args.input_scale = static_cast<const float*>(
          call.aligned(checked_scalar(call, "input_scale", *input_scale), sizeof(float)));
    }
    if (config) args.config = config->c_str();
    return args;
  }

  [[nodiscard]] Sizes result_sizes(int64_t columns) const {
    Sizes sizes = x.sizes();
    sizes.back() = columns;
    return sizes;
  }

  [[nodiscard]] Dtype result_dtype() const {
    return out_dtype.value_or(x.is_quantized() ? aoti_torch_dtype_bfloat16() : dtype_of(x.data()));
  }

  Operand x, w, bias;
  std::optional<std::string> activation;
  double alpha;
  std::string precision;
  OptionalTensor input_scale;
  std::optional<Dtype> out_dtype;
  std::optional<std::string> config;
  bool stacked;
};

#define FOURGE_FUSED_PRODUCT                                                      \
  FOURGE_PRODUCT                                                                  \
  ", bool gated, int? interleave, bool up_first, float clamp, float gate_alpha, " \
  "float up_offset, Tensor? smooth, Tensor? residual, Tensor? residual_gate, "    \
  "Tensor(d!)? preactivation, Tensor(e!)? amax, " FOURGE_RESULT

// A product with every option, in the order of FOURGE_FUSED_PRODUCT.
class FusedProduct {
 public:
  explicit FusedProduct(Stack& stack)
      : product_(stack),
        gated_(stack.take<bool>()),
        interleave_(stack.take<std::optional<int64_t>>()),
        up_first_(stack.take<bool>()),
        clamp_(stack.take<double>()),
        gate_alpha_(stack.take<double>()),
        up_offset_(stack.take<double>()),
        smooth_("smooth", stack.take<OptionalTensor>()),
        residual_("residual", stack.take<OptionalTensor>()),
        residual_gate_("residual_gate", stack.take<OptionalTensor>()),
        preactivation_("preactivation_out", stack.take<OptionalTensor>()),
        amax_(stack.take<OptionalTensor>()),
        result_(stack) {
    if (gated_) stack.rename("gated_linear");
  }

  [[nodiscard]] const Tensor& x() const { return product_.x.data(); }
  [[nodiscard]] const Result& result() const { return result_; }

  fourge_linear_args describe(Call& call) {
    const bool stacked = product_.stacked;
    fourge_linear_args args = product_.describe(call);
    if (gated_) args.gate = gate();
    const Sizes sizes = product_.result_sizes(gated_ ? args.w.rows / 2 : args.w.rows);
    args.smooth = smooth_.describe_vector(call);
    residual_.check_sizes("the result", sizes);
    args.residual = residual_.describe(call, stacked);
    args.residual_gate = describe_broadcast(call, residual_gate_, "the result", sizes);
    preactivation_.check_sizes("the product", product_.result_sizes(args.w.rows));
    args.preactivation = preactivation_.describe_output(call, stacked);
    if (amax_) args.amax = static_cast<float*>(checked_scalar(call, "amax", *amax_).data_ptr());
    args.out = result_.describe(call, sizes, stacked, product_.result_dtype());
    const Operands inputs = {&product_.x, &product_.w, &product_.bias, &smooth_, &residual_gate_};
    result_.keep_apart(call, args.out.tensor, inputs, {&residual_});
    keep_apart(call, preactivation_, args.preactivation, inputs, {});
    keep_apart(call, preactivation_, args.preactivation, {&residual_}, {});
    return args;
  }

 private:
  [[nodiscard]] fourge_gate gate() const {
    const int64_t run = interleave_.value_or(0);
    require(!interleave_ || (run > 0 && std::in_range<int32_t>(run)), "interleave is ", run,
            ", but must be a power of two up to 64");
    return {.enabled = 1,
            .interleave = static_cast<int32_t>(run),
            .up_first = up_first_ ? 1 : 0,
            .clamp = static_cast<float>(clamp_),
            .alpha = static_cast<float>(gate_alpha_),
            .up_offset = static_cast<float>(up_offset_)};
  }

  Product product_;
  bool gated_;
  std::optional<int64_t> interleave_;
  bool up_first_;
  double clamp_, gate_alpha_, up_offset_;
  Operand smooth_, residual_, residual_gate_, preactivation_;
  OptionalTensor amax_;
  Result result_;
};

void plan_and_run(Call& call, const fourge_linear_args& args) {
  fourge_plan plan;
  const fourge_status status = fourge_linear_plan(call.context(), &args, &plan);
  // A forced config that cannot take the call is the caller's mistake.
  check(status == FOURGE_UNSUPPORTED && args.config != nullptr ? FOURGE_INVALID_ARGUMENT : status);
  call.reserve_workspace(plan.workspace_bytes);
  check(fourge_linear(call.context(), &args));
}

// The usual call has an operator of its own, since every argument costs host time.
struct Linear {
  static constexpr const char* kName = "linear";
  static constexpr const char* kSchema = "linear(" FOURGE_PRODUCT ") -> Tensor";

  static void run(Stack& stack) {
    const Product product(stack);

    Call call("x", product.x.data());
    fourge_linear_args args = product.describe(call);
    const Operand out =
        Operand::allocate(call, "out_dtype", product.result_sizes(args.w.rows), product.result_dtype());
    args.out.tensor = out.describe(call, product.stacked);
    plan_and_run(call, args);
    stack.give(out.data());
  }
};

struct FusedLinear {
  static constexpr const char* kName = "linear";

  static void run(Stack& stack) {
    FusedProduct product(stack);

    product.result().check_operator(stack);
    Call call("x", product.x());
    plan_and_run(call, product.describe(call));
    call.finish();
    product.result().give(stack);
  }
};

// Returns whether the call is supported, its kernel or else the reason, and its workspace.
struct PlanLinear {
  static constexpr const char* kName = "linear";
  static constexpr const char* kSchema = "plan_linear(" FOURGE_FUSED_PRODUCT ") -> (bool, str, int)";

  static void run(Stack& stack) {
    FusedProduct product(stack);

    Call call("x", product.x());
    const fourge_linear_args args = product.describe(call);
    fourge_plan plan{};
    const fourge_status status = fourge_linear_plan(call.context(), &args, &plan);
    if (status != FOURGE_UNSUPPORTED) check(status);
    stack.give(status == FOURGE_OK);
    stack.give(std::string(status == FOURGE_OK ? plan.kernel : last_reason()));
    stack.give(static_cast<int64_t>(plan.workspace_bytes));
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fourge, library) {
  library.def(Linear::kSchema).def(PlanLinear::kSchema);
  define_variants(library, "fused_linear", FOURGE_FUSED_PRODUCT);
}

STABLE_TORCH_LIBRARY_IMPL(fourge, CompositeExplicitAutograd, library) {
  library.impl("linear", boxed<Linear>).impl("plan_linear", boxed<PlanLinear>);
  implement_variants(library, "fused_linear", boxed<FusedLinear>);
}

}  // namespace fourge::binding
