// One call of an operator: its arguments, its device, its allocations and its failures.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/error.hpp"
#include "fourge/fourge.h"

namespace fourge::binding {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = std::vector<int64_t>;
// PyTorch's own number for a type. The ScalarType of the 2.10 ABI cannot hold every one.
using Dtype = int32_t;

// The dispatcher's stack. An operator takes all its arguments, in the schema's order, before it
// checks any: those left on the stack by an exception would leak.
class Stack {
 public:
  Stack(const char* operation, StableIValue* values, uint64_t results)
      : operation_(operation), next_argument_(values), next_result_(values), results_(results) {}

  template <class T>
  T take() {
    return torch::stable::detail::to<T>(*next_argument_++);
  }
  template <class T>
  void give(const T& result) {
    *next_result_++ = torch::stable::detail::from(result);
  }
  // Refuses a variant of the operator that returns another number of results.
  void check_results(uint64_t wanted) const {
    require(results_ == wanted, "out and out_format ask for ", wanted, " results, but this operator returns ",
            results_);
  }

  // The Python function that errors name.
  [[nodiscard]] const char* operation() const { return operation_; }
  void rename(const char* operation) { operation_ = operation; }

 private:
  const char* operation_;
  StableIValue* next_argument_;
  StableIValue* next_result_;
  uint64_t results_;
};

// Where a call runs: the device of its first tensor, on PyTorch's current stream or thread pool.
class Call {
 public:
  Call(const char* name, const Tensor& first);

  [[nodiscard]] const fourge_context* context() const { return &context_; }
  // Also refuses a sparse tensor.
  void check_device(std::string_view name, std::string_view part, const Tensor& tensor) const;
  [[nodiscard]] Tensor allocate(std::span<const int64_t> sizes, Dtype dtype) const;
  // PyTorch's allocator keeps it from other streams, and alive for a captured graph.
  void reserve_workspace(size_t bytes);
  // The address of a dense copy that lives as long as the call.
  void* copy_of(const Tensor& tensor);
  // The address of `tensor`, or of a copy if it has gaps or its elements are not aligned.
  void* dense(const Tensor& tensor);
  // The same, and finish() copies it back.
  void* dense_to_update(const Tensor& tensor);
  // Dense memory that finish() copies to `target`.
  void* stand_in_for(const Tensor& target, Dtype dtype);
  void finish();

 private:
  const char* first_name_;
  fourge_context context_{};
  OptionalTensor workspace_;
  std::vector<Tensor> copies_;
  std::vector<std::pair<Tensor, Tensor>> targets_and_stand_ins_;
};

std::span<const int64_t> sizes_of(const Tensor& tensor);
Dtype dtype_of(const Tensor& tensor);

inline bool is_aligned(const void* pointer, size_t alignment) {
  return reinterpret_cast<uintptr_t>(pointer) % alignment == 0;
}

// The C API's last error, less the name of the C function.
std::string_view last_reason();
void check(fourge_status status);

// python/fourge/_call.py tells a bad argument from other failures by the message's first words.
[[noreturn]] void raise_in_python(const char* operation, const Error& error);

// An Operator has a kName and a static run(Stack&).
template <class Operator>
void boxed(StableIValue* values, uint64_t /*arguments*/, uint64_t results) {
  Stack stack(Operator::kName, values, results);
  try {
    Operator::run(stack);
  } catch (const Error& error) {
    raise_in_python(stack.operation(), error);
  }
}

template <class Value>
struct Choice {
  std::string_view name;
  Value value;
};

template <class Value, size_t kCount>
Value choose(const char* argument, std::string_view name, const std::array<Choice<Value>, kCount>& choices) {
  const auto found = std::find_if(choices.begin(), choices.end(),
                                  [&](const Choice<Value>& choice) { return choice.name == name; });
  if (found != choices.end()) return found->value;
  std::string names;
  for (const Choice<Value>& choice : choices) names.append(names.empty() ? "" : ", ").append(choice.name);
  fail(FOURGE_INVALID_ARGUMENT, argument, " is '", name, "', but must be one of ", names);
}

}  // namespace fourge::binding
