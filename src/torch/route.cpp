#include "torch/operand.hpp"

namespace fourge::binding {
namespace {

constexpr std::array<Choice<fourge_scoring>, 2> kScorings = {
    {{"softmax", FOURGE_SOFTMAX}, {"sigmoid", FOURGE_SIGMOID}}};

int32_t narrowed(const char* name, int64_t value) {
  require(std::in_range<int32_t>(value), name, " is ", value, ", but must fit in 32 bits");
  return static_cast<int32_t>(value);
}

struct Route {
  static constexpr const char* kName = "route";
  static constexpr const char* kSchema =
      "route(Tensor logits, int top_k, str scoring, Tensor? bias, int groups, int? top_groups, "
      "int group_voters, bool renormalize, float scale) -> (Tensor, Tensor)";

  static void run(Stack& stack) {
    const Operand logits("logits", stack.take<Tensor>());
    const auto top_k = stack.take<int64_t>();
    const auto scoring = stack.take<std::string>();
    const Operand bias("bias", stack.take<OptionalTensor>());
    const auto groups = stack.take<int64_t>();
    const auto top_groups = stack.take<std::optional<int64_t>>();
    const auto group_voters = stack.take<int64_t>();
    const auto renormalize = stack.take<bool>();
    const auto scale = stack.take<double>();

    Call call("logits", logits.data());
    fourge_route_args args = fourge_route_defaults();
    args.logits = logits.describe(call, false);
    args.bias = bias.describe_vector(call);
    args.scoring = choose("scoring", scoring, kScorings);
    args.groups = narrowed("groups", groups);
    args.top_groups = narrowed("top_groups", top_groups.value_or(groups));
    args.group_voters = narrowed("group_voters", group_voters);
    args.renormalize = renormalize ? 1 : 0;
    args.scale = static_cast<float>(scale);
    require(top_k >= 0 && top_k <= FOURGE_MOST_EXPERTS_PER_TOKEN, "top_k is ", top_k,
            ", but must be from 0 to ", FOURGE_MOST_EXPERTS_PER_TOKEN);
    Sizes sizes = logits.sizes();
    sizes.back() = top_k;
    const Tensor ids = call.allocate(sizes, aoti_torch_dtype_int32());
    const Tensor weights = call.allocate(sizes, aoti_torch_dtype_float32());
    args.out = {fourge_matrix(FOURGE_FP32, args.logits.rows, top_k, weights.data_ptr()), ids.data_ptr(),
                sizeof(int32_t)};
    check(fourge_route(call.context(), &args));
    stack.give(ids);
    stack.give(weights);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fourge, library) { library.def(Route::kSchema); }
STABLE_TORCH_LIBRARY_IMPL(fourge, CompositeExplicitAutograd, library) { library.impl("route", boxed<Route>); }

}  // namespace fourge::binding
