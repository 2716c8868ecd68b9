#include "format/routing.hpp"
#include "ops/checks.hpp"
#include "ops/entry.hpp"
#include "ops/product.hpp"
#include "ops/routing.hpp"

namespace fourge {
namespace {

void check_tensors(const fourge_route_args& args) {
  const fourge_tensor& logits = args.logits;
  const fourge_tensor& weights = args.out.weights;
  check_plain("logits", logits);
  check_one_matrix("logits", logits);
  check_expert_count("logits", logits, logits.columns);
  check_vector("bias", args.bias, "logits", logits);
  check_routing(args.out);
  check_plain_output("expert_weights", weights);
  require(weights.rows == logits.rows, "expert_weights is ", Shape{weights}, ", but logits is ",
          Shape{logits}, "; they need as many tokens");
  check_apart("expert_weights", weights, "logits", logits);
}

void check_options(const fourge_route_args& args) {
  const int scoring = number_in(args.scoring);
  require(scoring == FOURGE_SOFTMAX || scoring == FOURGE_SIGMOID, "scoring is ", scoring,
          ", which is not a fourge_scoring");
  require(is_finite(args.scale), "scale is ", args.scale, ", but must be finite");
  const int64_t experts = args.logits.columns;
  require(args.groups >= 1 && args.groups <= kMostGroups && experts % args.groups == 0, "groups is ",
          args.groups, ", but must be from 1 to ", kMostGroups, " and divide the ", experts, " experts");
  require(args.top_groups >= 1 && args.top_groups <= args.groups, "top_groups is ", args.top_groups,
          ", but must be from 1 to groups, which is ", args.groups);
  require(args.group_voters == 1 || args.group_voters == 2, "group_voters is ", args.group_voters,
          ", but must be 1 or 2");
  const int64_t group_size = experts / args.groups;
  require(!limits_groups(args) || args.group_voters <= group_size, "group_voters is ", args.group_voters,
          ", but a group has one expert");
  require(args.out.weights.columns <= args.top_groups * group_size, "top_k is ", args.out.weights.columns,
          ", but a token can choose among ", args.top_groups * group_size, " experts");
}

}  // namespace
}  // namespace fourge

using namespace fourge;

fourge_route_args fourge_route_defaults() {
  fourge_route_args args{};
  args.out.id_bytes = sizeof(int32_t);
  args.groups = 1;
  args.top_groups = 1;
  args.group_voters = 2;
  args.scale = 1;
  return args;
}

fourge_status fourge_route(const fourge_context* context, const fourge_route_args* args) {
  return guarded("route", [&] {
    const Backend& backend = backend_of(context);
    check_tensors(required(args, "args"));
    check_options(*args);
    if (!is_empty(args->out.weights)) backend.route(*context, *args);
  });
}
