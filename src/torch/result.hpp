// Where a fused operation's result goes: a new tensor, a new quantized tensor or the caller's `out`.
#pragma once

#include "torch/operand.hpp"

// The last arguments of a fused operation. Without `out`, a format asks for a new quantized tensor.
#define FOURGE_RESULT                                                                                       \
  "Tensor(a!)? out, Tensor(b!)? out_scales, Tensor(c!)? out_global_scale, str? out_format, int out_block, " \
  "Tensor? out_scale"

namespace fourge::binding {

// An operator must not return its argument, so this is empty if the scale is given.
Tensor allocate_global_scale(const Call& call, const fourge_tensor& layout, bool stacked, bool per_row,
                             bool given);

using Operands = std::initializer_list<const Operand*>;

// Sends a plain output through other memory if it may share some with an input, and refuses a quantized
// one. It may be exactly one of the `in_place` inputs, whose elements are each read before being written.
void keep_apart(Call& call, const Operand& output, fourge_tensor& described, Operands inputs,
                Operands in_place);

class Result {
 public:
  explicit Result(Stack& stack)
      : out_("out", stack, Operand::Optional{}),
        scale_(stack.take<OptionalTensor>()),
        is_new_(!out_.is_given()) {}

  [[nodiscard]] bool is_quantized_stack() const { return out_.is_quantized_stack(); }
  // Refuses a variant of the operator that returns something else.
  void check_operator(const Stack& stack) const;

  // Allocates the result, or checks `out`. A quantized result is rounded to `dtype` first.
  fourge_output describe(Call& call, const Sizes& sizes, bool stacked, Dtype dtype);
  void keep_apart(Call& call, fourge_tensor& described, Operands inputs, Operands in_place) const;
  void give(Stack& stack) const;

 private:
  void allocate(const Call& call, const Sizes& sizes, bool stacked, Dtype dtype);

  Operand out_;
  OptionalTensor scale_;
  bool is_new_;
  OptionalTensor computed_scale_;
};

// A schema has one kind of result, so each fused operation is several operators with the same
// arguments: `name_writing`, `name_quantized` and `name_into`. Inductor fails on an operator with one
// result that may write to its arguments but is given none to write, so `name` serves those calls.
struct Variant {
  const char* suffix;
  const char* results;
  bool writes;
};

inline constexpr Variant kPlainVariant = {"", "Tensor", false};
inline constexpr Variant kWritingVariant = {"_writing", "Tensor", true};
inline constexpr Variant kQuantizedVariant = {"_quantized", "(Tensor, Tensor, Tensor)", true};
inline constexpr Variant kIntoVariant = {"_into", "()", true};
inline constexpr std::array kAllVariants = {kPlainVariant, kWritingVariant, kQuantizedVariant, kIntoVariant};

using Library = torch::stable::detail::StableLibrary;
void define_variants(Library& library, const std::string& name, const char* arguments,
                     std::span<const Variant> variants = kAllVariants);
void implement_variants(Library& library, const std::string& name,
                        void (*kernel)(StableIValue*, uint64_t, uint64_t),
                        std::span<const Variant> variants = kAllVariants);

}  // namespace fourge::binding
