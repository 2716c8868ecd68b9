#include "mage_nvfp4.h"

#include <array>
#include <cstdio>
#include <new>
#include <stdexcept>
#include <string>

#include "fourge/fourge.h"
#include "memory.hpp"

namespace {

struct Context {
  int device;
  mage::Allocator allocate;
};

thread_local std::array<char, 512> last_error{};

template <class Body>
int guarded(const char* function, Body body) noexcept {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    std::snprintf(last_error.data(), last_error.size(), "%s: %s", function, error.what());
    return 1;
  }
}

void check(fourge_status status) {
  if (status != FOURGE_OK) throw std::runtime_error(fourge_last_error());
}

void check_pointer(const char* name, const void* pointer) {
  if (pointer == nullptr) throw std::invalid_argument(std::string(name) + " is NULL");
}

void check_bytes(const std::string& name, size_t given, size_t needed, const fourge_tensor& w) {
  if (given == needed) return;
  throw std::invalid_argument(name + " is " + std::to_string(given) + ", but weights of [" +
                              std::to_string(w.rows) + ", " + std::to_string(w.columns) + "] take " +
                              std::to_string(needed));
}

mage::Scratch allocate_on_host(size_t bytes, void* /*stream*/) {
  static constexpr std::align_val_t kAlignment{FOURGE_WORKSPACE_ALIGNMENT};
  return {operator new(bytes, kAlignment), [](void* used) { operator delete(used, kAlignment); }};
}

// Fourge has one descriptor for inputs and outputs, and writes to no input.
fourge_tensor input(fourge_type type, int rows, int columns, const void* data) {
  return fourge_matrix(type, rows, columns, const_cast<void*>(data));
}

void run(const Context& context, const fourge_linear_args& args, size_t stream) {
  fourge_context where{};
  where.device = context.device;
  where.stream = reinterpret_cast<void*>(stream);  // NOLINT(performance-no-int-to-ptr): the interface's type
  fourge_plan plan{};
  check(fourge_linear_plan(&where, &args, &plan));
  const mage::Scratch scratch =
      plan.workspace_bytes == 0 ? nullptr : context.allocate(plan.workspace_bytes, where.stream);
  where.workspace = scratch.get();
  where.workspace_bytes = plan.workspace_bytes;
  check(fourge_linear(&where, &args));
}

}  // namespace

const char* mage_nvfp4_last_error() { return last_error.data(); }

int mage_nvfp4_create_context(int device, void** context) {
  return guarded("create_context", [&] {
    check_pointer("context", context);
    *context = nullptr;
    if (device != FOURGE_CPU && (device < 0 || device >= fourge_gpu_count())) {
      throw std::invalid_argument("device is " + std::to_string(device) + ", but must be -1 or one of " +
                                  std::to_string(fourge_gpu_count()) + " GPUs");
    }
    *context = std::make_unique<Context>(
                   Context{device, device == FOURGE_CPU ? allocate_on_host : mage::gpu_allocator(device)})
                   .release();
  });
}

int mage_nvfp4_destroy_context(void* context) {
  delete static_cast<Context*>(context);
  return 0;
}

int mage_nvfp4_gelu_up_forward(void* context, const void* x, const void* codes, size_t code_bytes,
                               const void* scales, size_t scale_bytes, const float* global_scale,
                               const void* bias, void* y, int m, int k, int n, size_t stream) {
  return guarded("gelu_up_forward", [&] {
    check_pointer("context", context);
    check_pointer("global_scale", global_scale);
    const Context& own = *static_cast<const Context*>(context);

    fourge_linear_args args = fourge_linear_defaults();
    args.w = input(FOURGE_NVFP4, n, k, codes);
    args.w.scales = static_cast<uint8_t*>(const_cast<void*>(scales));
    args.w.global_scale = const_cast<float*>(global_scale);
    fourge_storage storage{};
    check(fourge_storage_of(own.device, &args.w, &storage));
    check_bytes("code_bytes", code_bytes, n * storage.row_bytes, args.w);
    check_bytes("scale_bytes", scale_bytes, storage.scale_bytes, args.w);

    args.x = input(FOURGE_BF16, m, k, x);
    if (bias != nullptr) args.bias = input(FOURGE_BF16, 1, n, bias);
    args.out.tensor = fourge_matrix(FOURGE_BF16, m, n, y);
    args.activation = FOURGE_GELU_TANH;
    args.precision = FOURGE_PRECISION_W4A8;
    run(own, args, stream);
  });
}
