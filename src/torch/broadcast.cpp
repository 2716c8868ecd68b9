#include "torch/broadcast.hpp"

#include <torch/csrc/stable/ops.h>

#include "format/tensor.hpp"

namespace fourge::binding {
namespace {

struct Axis {
  int64_t size = 1, stride = 0;
};

// The strides that show a tensor in the target's shape.
Sizes expanded_strides(std::span<const int64_t> sizes, std::span<const int64_t> strides,
                       const Sizes& target) {
  Sizes expanded(target.size(), 0);
  const size_t missing = target.size() - sizes.size();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1) expanded[missing + dim] = strides[dim];
  }
  return expanded;
}

// The fewest axes that step through the rows, innermost first.
std::vector<Axis> row_axes(const Sizes& sizes, const Sizes& strides) {
  std::vector<Axis> axes;
  for (size_t dim = sizes.size() - 1; dim-- > 0;) {
    if (sizes[dim] == 1) continue;
    if (!axes.empty() && strides[dim] == axes.back().size * axes.back().stride) {
      axes.back().size *= sizes[dim];
    } else {
      axes.push_back({sizes[dim], strides[dim]});
    }
  }
  return axes;
}

void* dense_copy(Call& call, const Tensor& tensor, const Sizes& sizes, const Sizes& strides) {
  AtenTensorHandle view = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), std::ssize(sizes), sizes.data(),
                                                        strides.data(), 0, &view));
  return call.copy_of(Tensor(view));
}

// One global scale for each row of `sizes`, which has at least the operand's own rows.
float* row_scales(Call& call, const Operand& operand, const fourge_tensor& own, Sizes sizes) {
  Sizes own_sizes = operand.sizes();
  own_sizes.back() = sizes.back() = 1;
  Sizes strides(own_sizes.size(), 0);
  if (own.global_scope == FOURGE_PER_BATCH) {
    strides.front() = 1;
  } else {
    int64_t stride = 1;
    for (size_t dim = strides.size(); dim-- > 0; stride *= own_sizes[dim]) strides[dim] = stride;
  }
  return static_cast<float*>(
      dense_copy(call, operand.global_scale(), sizes, expanded_strides(own_sizes, strides, sizes)));
}

void check_broadcasts(const Operand& operand, const char* target_name, const Sizes& target) {
  const Sizes sizes = operand.sizes();
  const bool fits = sizes.size() <= target.size() &&
                    std::equal(sizes.rbegin(), sizes.rend(), target.rbegin(),
                               [](int64_t own, int64_t other) { return own == other || own == 1; });
  require(fits, operand.name(), " is ", Shape{sizes}, ", which does not broadcast to ", target_name,
          ", which is ", Shape{target});
  if (!operand.is_quantized()) return;
  require(is_fp8(operand.format().type()), operand.name(), " is ", operand.format().name,
          ", but must be bf16, fp16, fp32 or fp8");
}

}  // namespace

fourge_tensor describe_broadcast(Call& call, const Operand& operand, const char* target_name,
                                 const Sizes& target) {
  if (!operand.is_given()) return {};
  check_broadcasts(operand, target_name, target);
  const Tensor& data = operand.data();
  call.check_device(operand.name(), "", data);
  const fourge_tensor own = operand.is_quantized()
                                ? operand.layout(call, operand.is_quantized_stack())
                                : fourge_matrix(plain_type(operand.name(), dtype_of(data)), 1, 1, nullptr);
  const auto own_sizes = sizes_of(data);
  const Sizes strides = expanded_strides(own_sizes, {data.strides().data(), own_sizes.size()}, target);

  // The C API repeats each row over neighbouring tokens, so the innermost broadcast dimensions drop out.
  Sizes sizes = target;
  for (size_t back = 2; back <= sizes.size(); ++back) {
    if (back <= own_sizes.size() && own_sizes[own_sizes.size() - back] != 1) break;
    sizes[sizes.size() - back] = 1;
  }

  fourge_tensor t = dense_layout(operand.name(), own.type, sizes, false);
  std::vector<Axis> axes = row_axes(sizes, strides);
  t.data = data.data_ptr();
  if (axes.size() > 2 || !is_aligned(t.data, element_bytes(t.type))) {
    t.data = dense_copy(call, data, sizes, strides);
  } else {
    axes.resize(2);
    t.column_stride = strides.back();
    t.rows = axes[0].size;
    t.row_stride = axes[0].stride;
    t.batches = axes[1].size;
    t.batch_stride = axes[1].stride;
  }
  if (!operand.is_quantized()) return t;

  const bool is_shared = own.global_scope == FOURGE_PER_TENSOR;
  const bool fits_rows = own.global_scope == FOURGE_PER_ROW && own.batches * own.rows == t.batches * t.rows;
  t.global_scope = is_shared ? FOURGE_PER_TENSOR : FOURGE_PER_ROW;
  t.global_scale = is_shared || fits_rows ? static_cast<float*>(call.dense(operand.global_scale()))
                                          : row_scales(call, operand, own, sizes);
  return t;
}

}  // namespace fourge::binding
