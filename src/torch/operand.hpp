// PyTorch's tensors, plain or quantized, as the C API's descriptors.
#pragma once

#include "torch/call.hpp"

// The arguments that stand for one Operand in a schema. python/fourge/qtensor.py supplies them.
#define FOURGE_OPERAND(name)                                                                                 \
  "Tensor " name ", Tensor? " name "_scales, Tensor? " name "_global_scale, str? " name "_format, int " name \
  "_block"

namespace fourge::binding {

// Prints as [2, 3].
struct Shape {
  std::span<const int64_t> sizes;
};
std::ostream& operator<<(std::ostream& stream, Shape shape);

std::span<const int64_t> sizes_of(const Tensor& tensor);
Dtype dtype_of(const Tensor& tensor);
fourge_type plain_type(const char* name, Dtype dtype);
fourge_type quantized_type(std::string_view format);

// Dense and without memory. Leading dimensions are rows, but for the first of a stack.
fourge_tensor dense_layout(const char* name, fourge_type type, std::span<const int64_t> sizes, bool stacked);

// Points `layout` at block scales and a global scale, after checking that they fit it.
void attach_scales(const Call& call, const char* name, const Tensor& scales, const Tensor& global_scale,
                   fourge_tensor& layout);

// One fp32 number on the call's device, or NULL.
const float* optional_scalar(const Call& call, const char* name, const std::optional<Tensor>& tensor);

class Operand {
 public:
  Operand(const char* name, Stack& stack);
  Operand(const char* name, Tensor plain) : name_(name), data_(std::move(plain)) {}

  static Operand allocate(const Call& call, const char* name, const Sizes& sizes, Dtype dtype);
  static Operand allocate(const Call& call, const char* name, const Sizes& sizes, bool stacked,
                          const std::string& format, int64_t block, Tensor global_scale);

  [[nodiscard]] bool is_quantized() const { return format_.has_value(); }
  // A quantized stack has one row of scales for each matrix.
  [[nodiscard]] bool is_quantized_stack() const { return scales_ && scales_->dim() == 2; }
  [[nodiscard]] const Tensor& data() const { return data_; }
  [[nodiscard]] const Tensor& scales() const { return scales_.value(); }
  // In elements, not bytes of codes.
  [[nodiscard]] Sizes sizes() const;

  // Valid while this object lives. Copies a plain tensor whose rows are not evenly spaced.
  fourge_tensor describe(const Call& call, bool stacked);

 private:
  fourge_tensor describe_plain(bool stacked);
  [[nodiscard]] fourge_tensor describe_quantized(const Call& call, bool stacked) const;

  const char* name_;
  Tensor data_;
  std::optional<Tensor> scales_;
  std::optional<Tensor> global_scale_;
  std::optional<std::string> format_;
  int64_t block_ = 0;  // in w4a8, whose codes do not tell it, the length of a row
};

// The bytes that `layout` needs on the call's device. A refusal names the tensor `name`.
fourge_storage storage_of(const Call& call, const char* name, const fourge_tensor& layout);
fourge_tensor quantized_layout(const char* name, std::string_view format, int64_t block,
                               std::span<const int64_t> sizes, bool stacked);
Tensor allocate_scales(const Call& call, const char* name, const fourge_tensor& layout, bool stacked);

}  // namespace fourge::binding
