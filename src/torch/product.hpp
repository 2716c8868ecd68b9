// What the operators of linear and of the experts share.
#pragma once

#include "torch/operand.hpp"

// The arguments that stand for a Gate in a schema. python/fourge/_product.py supplies them.
#define FOURGE_GATE \
  "bool gated, int? interleave, bool up_first, float clamp, float gate_alpha, float up_offset"
// What a plan's operator returns: whether the call is supported, its kernel or else the reason, and its
// workspace.
#define FOURGE_PLAN "(bool, str, int)"

namespace fourge::binding {

fourge_activation activation_named(const std::optional<std::string>& name);
fourge_precision precision_named(const std::string& name);

// [N], or [E, N] for a stack. Absent if it is not given.
fourge_tensor describe_bias(Call& call, const Operand& bias, bool stacked);

// By default the type of x, or bf16 if that is quantized.
Dtype result_dtype(const Operand& x, std::optional<Dtype> out_dtype);

class Gate {
 public:
  explicit Gate(Stack& stack)
      : enabled_(stack.take<bool>()),
        interleave_(stack.take<std::optional<int64_t>>()),
        up_first_(stack.take<bool>()),
        clamp_(stack.take<double>()),
        alpha_(stack.take<double>()),
        up_offset_(stack.take<double>()) {}

  [[nodiscard]] bool is_enabled() const { return enabled_; }
  [[nodiscard]] fourge_gate describe() const;

 private:
  bool enabled_;
  std::optional<int64_t> interleave_;
  bool up_first_;
  double clamp_, alpha_, up_offset_;
};

// An operation of the C API that needs a workspace.
template <class Args>
struct Planned {
  fourge_status (*plan)(const fourge_context*, const Args*, fourge_plan*);
  fourge_status (*execute)(const fourge_context*, const Args*);

  void run(Call& call, const Args& args) const {
    fourge_plan result;
    const fourge_status status = plan(call.context(), &args, &result);
    // A forced config that cannot take the call is the caller's mistake.
    check(status == FOURGE_UNSUPPORTED && args.config != nullptr ? FOURGE_INVALID_ARGUMENT : status);
    call.reserve_workspace(result.workspace_bytes);
    check(execute(call.context(), &args));
    call.finish();
  }

  // As FOURGE_PLAN.
  void give_plan(Stack& stack, const Call& call, const Args& args) const {
    fourge_plan result{};
    const fourge_status status = plan(call.context(), &args, &result);
    if (status != FOURGE_UNSUPPORTED) check(status);
    stack.give(status == FOURGE_OK);
    stack.give(std::string(status == FOURGE_OK ? result.kernel : last_reason()));
    stack.give(static_cast<int64_t>(result.workspace_bytes));
  }
};

}  // namespace fourge::binding
