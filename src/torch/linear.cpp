#include "torch/broadcast.hpp"
#include "torch/product.hpp"
#include "torch/result.hpp"

namespace fourge::binding {
namespace {

constexpr Planned<fourge_linear_args> kLinear = {fourge_linear_plan, fourge_linear};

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
    args.bias = describe_bias(call, bias, stacked);
    args.activation = activation_named(activation);
    args.alpha = static_cast<float>(alpha);
    args.precision = precision_named(precision);
    if (input_scale) {
      args.input_scale =
          static_cast<const float*>(call.dense(checked_scalar(call, "input_scale", *input_scale)));
    }
    if (config) args.config = config->c_str();
    return args;
  }

  [[nodiscard]] Sizes result_sizes(int64_t columns) const {
    Sizes sizes = x.sizes();
    sizes.back() = columns;
    return sizes;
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

#define FOURGE_FUSED_PRODUCT                                                   \
  FOURGE_PRODUCT ", " FOURGE_GATE                                              \
                 ", Tensor? smooth, Tensor? residual, Tensor? residual_gate, " \
                 "Tensor(d!)? preactivation, Tensor(e!)? amax, " FOURGE_RESULT

// A product with every option, in the order of FOURGE_FUSED_PRODUCT.
class FusedProduct {
 public:
  explicit FusedProduct(Stack& stack)
      : product_(stack),
        gate_(stack),
        smooth_("smooth", stack.take<OptionalTensor>()),
        residual_("residual", stack.take<OptionalTensor>()),
        residual_gate_("residual_gate", stack.take<OptionalTensor>()),
        preactivation_("preactivation_out", stack.take<OptionalTensor>()),
        amax_(stack.take<OptionalTensor>()),
        result_(stack) {
    if (gate_.is_enabled()) stack.rename("gated_linear");
  }

  [[nodiscard]] const Tensor& x() const { return product_.x.data(); }
  [[nodiscard]] const Result& result() const { return result_; }

  fourge_linear_args describe(Call& call) {
    const bool stacked = product_.stacked;
    fourge_linear_args args = product_.describe(call);
    args.gate = gate_.describe();
    const Sizes sizes = product_.result_sizes(gate_.is_enabled() ? args.w.rows / 2 : args.w.rows);
    args.smooth = smooth_.describe_vector(call);
    residual_.check_sizes("the result", sizes);
    args.residual = residual_.describe(call, stacked);
    args.residual_gate = describe_broadcast(call, residual_gate_, "the result", sizes);
    preactivation_.check_sizes("the product", product_.result_sizes(args.w.rows));
    args.preactivation = preactivation_.describe_output(call, stacked);
    if (amax_) args.amax = static_cast<float*>(checked_scalar(call, "amax", *amax_).data_ptr());
    args.out = result_.describe(call, sizes, stacked, result_dtype(product_.x, product_.out_dtype));
    const Operands inputs = {&product_.x, &product_.w, &product_.bias, &smooth_, &residual_gate_};
    result_.keep_apart(call, args.out.tensor, inputs, {&residual_});
    keep_apart(call, preactivation_, args.preactivation, inputs, {});
    keep_apart(call, preactivation_, args.preactivation, {&residual_}, {});
    return args;
  }

 private:
  Product product_;
  Gate gate_;
  Operand smooth_, residual_, residual_gate_, preactivation_;
  OptionalTensor amax_;
  Result result_;
};

// The usual call has an operator of its own, since every argument costs host time.
struct Linear {
  static constexpr const char* kName = "linear";
  static constexpr const char* kSchema = "linear(" FOURGE_PRODUCT ") -> Tensor";

  static void run(Stack& stack) {
    const Product product(stack);

    Call call("x", product.x.data());
    fourge_linear_args args = product.describe(call);
    const Operand out = Operand::allocate(call, "out_dtype", product.result_sizes(args.w.rows),
                                          result_dtype(product.x, product.out_dtype));
    args.out.tensor = out.describe(call, product.stacked);
    kLinear.run(call, args);
    stack.give(out.data());
  }
};

struct FusedLinear {
  static constexpr const char* kName = "linear";

  static void run(Stack& stack) {
    FusedProduct product(stack);

    product.result().check_operator(stack);
    Call call("x", product.x());
    kLinear.run(call, product.describe(call));
    product.result().give(stack);
  }
};

struct PlanLinear {
  static constexpr const char* kName = "linear";
  static constexpr const char* kSchema = "plan_linear(" FOURGE_FUSED_PRODUCT ") -> " FOURGE_PLAN;

  static void run(Stack& stack) {
    FusedProduct product(stack);

    Call call("x", product.x());
    kLinear.give_plan(stack, call, product.describe(call));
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
