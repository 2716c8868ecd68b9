#include "torch/broadcast.hpp"
#include "torch/result.hpp"

namespace fourge::binding {
namespace {

struct Norm {
  static constexpr const char* kName = "layer_norm";
  static constexpr const char* kArguments =
      "Tensor x, bool rms, float eps, Tensor? weight, Tensor? bias, Tensor? smooth, " FOURGE_OPTIONAL_OPERAND("scale") ", "
      FOURGE_OPTIONAL_OPERAND("shift") ", Tensor? scale_table, Tensor? shift_table, Tensor? residual, Tensor(d!)? sum, " FOURGE_RESULT;

  static void run(Stack& stack) {
    const Operand x("x", stack.take<Tensor>());
    const auto rms = stack.take<bool>();
    const auto eps = stack.take<double>();
    const Operand weight("weight", stack.take<OptionalTensor>());
    const Operand bias("bias", stack.take<OptionalTensor>());
    const Operand smooth("smooth", stack.take<OptionalTensor>());
    const Operand scale("scale", stack, Operand::Optional{});
    const Operand shift("shift", stack, Operand::Optional{});
    const Operand scale_table("scale_table", stack.take<OptionalTensor>());
    const Operand shift_table("shift_table", stack.take<OptionalTensor>());
    const Operand residual("residual", stack.take<OptionalTensor>());
    const Operand sum("sum_out", stack.take<OptionalTensor>());
    Result result(stack);
    if (rms) stack.rename("rms_norm");

    result.check_operator(stack);
    Call call("x", x.data());
    const bool stacked = result.is_quantized_stack();
    const Sizes sizes = x.sizes();
    fourge_norm_args args = fourge_norm_defaults(rms ? FOURGE_RMS_NORM : FOURGE_LAYER_NORM);
    args.eps = static_cast<float>(eps);
    args.x = x.describe(call, stacked);
    args.weight = weight.describe_vector(call);
    args.bias = bias.describe_vector(call);
    args.smooth = smooth.describe_vector(call);
    args.scale = describe_broadcast(call, scale, "x", sizes);
    args.shift = describe_broadcast(call, shift, "x", sizes);
    args.scale_table = describe_broadcast(call, scale_table, "x", sizes);
    args.shift_table = describe_broadcast(call, shift_table, "x", sizes);
    residual.check_sizes("x", sizes);
    args.residual = residual.describe(call, stacked);
    sum.check_sizes("x", sizes);
    args.sum = sum.describe_output(call, stacked);
    args.out = result.describe(call, sizes, stacked, dtype_of(x.data()));
    const Operands terms = {&weight, &bias, &smooth, &scale, &shift, &scale_table, &shift_table};
    result.keep_apart(call, args.out.tensor, terms, {&x, &residual});
    keep_apart(call, sum, args.sum, terms, {&x, &residual});
    check(fourge_norm(call.context(), &args));
    call.finish();
    result.give(stack);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fourge, library) { define_variants(library, "norm", Norm::kArguments); }
STABLE_TORCH_LIBRARY_IMPL(fourge, CompositeExplicitAutograd, library) {
  implement_variants(library, "norm", boxed<Norm>);
}

}  // namespace fourge::binding
