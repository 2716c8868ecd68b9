#include "torch/call.hpp"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <stdexcept>

namespace fourge::binding {
namespace {

// Looked up at run time, so that the library also loads beside a PyTorch without CUDA.
void* current_stream(int32_t device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = reinterpret_cast<Getter>(
      dlsym(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  if (getter == nullptr) fail(FOURGE_UNSUPPORTED, "this PyTorch was not built for CUDA");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(getter(device, &stream));
  return stream;
}

void run_on_torch_threads(int64_t count, void (*body)(int64_t, int64_t, void*), void* state) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, body, state));
}

int32_t torch_threads() {
  uint32_t threads = 1;
  TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&threads));
  return static_cast<int32_t>(threads);
}

int32_t device_of(std::string_view name, std::string_view part, const Tensor& tensor) {
  int32_t layout = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
  require(layout == aoti_torch_layout_strided(), name, part,
          " is sparse, but must be a dense (strided) tensor");
  if (tensor.is_cuda()) return tensor.get_device_index();
  require(tensor.is_cpu(), name, part, " is on a device that is neither the CPU nor a CUDA GPU");
  return FOURGE_CPU;
}

std::string device_name(int32_t device) {
  return device == FOURGE_CPU ? "cpu" : "cuda:" + std::to_string(device);
}

bool is_dense(const Tensor& tensor) {
  return tensor.is_contiguous() &&
         is_aligned(tensor.data_ptr(), aoti_torch_dtype_element_size(dtype_of(tensor)));
}

}  // namespace

std::span<const int64_t> sizes_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.data(), sizes.size()};
}

Dtype dtype_of(const Tensor& tensor) {
  Dtype dtype = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return dtype;
}

Call::Call(const char* name, const Tensor& first) : first_name_(name) {
  context_.device = device_of(name, "", first);
  if (context_.device == FOURGE_CPU) {
    context_.threads = torch_threads();
    context_.parallel_for = run_on_torch_threads;
  } else {
    context_.stream = current_stream(context_.device);
  }
}

void Call::check_device(std::string_view name, std::string_view part, const Tensor& tensor) const {
  const int32_t device = device_of(name, part, tensor);
  if (device == context_.device) return;
  fail(FOURGE_INVALID_ARGUMENT, name, part, " is on ", device_name(device), ", but ", first_name_, " is on ",
       device_name(context_.device));
}

Tensor Call::allocate(std::span<const int64_t> sizes, Dtype dtype) const {
  Sizes strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i > 1; --i)
    strides[i - 2] = strides[i - 1] * std::max<int64_t>(sizes[i - 1], 1);
  const int32_t kind =
      context_.device == FOURGE_CPU ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle handle = nullptr;
  const AOTITorchError error = aoti_torch_empty_strided(std::ssize(sizes), sizes.data(), strides.data(),
                                                        dtype, kind, context_.device, &handle);
  if (error != AOTI_TORCH_SUCCESS)
    fail(FOURGE_RUNTIME_ERROR, "could not allocate memory on ", device_name(context_.device));
  return Tensor(handle);
}

void Call::reserve_workspace(size_t bytes) {
  if (bytes == 0) return;
  workspace_ = allocate(std::array{static_cast<int64_t>(bytes)}, aoti_torch_dtype_uint8());
  context_.workspace = workspace_->data_ptr();
  context_.workspace_bytes = bytes;
}

void* Call::copy_of(const Tensor& tensor) {
  Tensor& copy = copies_.emplace_back(allocate(sizes_of(tensor), dtype_of(tensor)));
  return torch::stable::copy_(copy, tensor).data_ptr();
}

void* Call::dense(const Tensor& tensor) { return is_dense(tensor) ? tensor.data_ptr() : copy_of(tensor); }

void* Call::dense_to_update(const Tensor& tensor) {
  if (is_dense(tensor)) return tensor.data_ptr();
  void* data = copy_of(tensor);
  targets_and_stand_ins_.emplace_back(tensor, copies_.back());
  return data;
}

void* Call::stand_in_for(const Tensor& target, Dtype dtype) {
  return targets_and_stand_ins_.emplace_back(target, allocate(sizes_of(target), dtype)).second.data_ptr();
}

void Call::finish() {
  for (auto& [target, stand_in] : targets_and_stand_ins_) torch::stable::copy_(target, stand_in);
}

std::string_view last_reason() {
  const std::string_view message = fourge_last_error();
  return message.substr(message.find(": ") + 2);
}

void check(fourge_status status) {
  if (status != FOURGE_OK) fail(status, last_reason());
}

void raise_in_python(const char* operation, const Error& error) {
  const std::string name = operation;
  if (error.status() == FOURGE_INVALID_ARGUMENT) throw std::invalid_argument(name + ": " + error.what());
  throw std::runtime_error(name + " failed: " + error.what());
}

}  // namespace fourge::binding
