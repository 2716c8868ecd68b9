#include "ops/entry.hpp"

#include <array>
#include <cstdio>

namespace fourge {
namespace {

thread_local std::array<char, 512> last_error;

}  // namespace

fourge_status record_failure(fourge_status status, const char* operation, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s: %s", operation, message);
  return status;
}

const Backend& backend_of(int device) {
  require(device >= FOURGE_CPU, "device is ", device, ", but must be FOURGE_CPU (-1) or a CUDA device");
  return device == FOURGE_CPU ? cpu::backend() : gpu::backend();
}

const Backend& backend_of(const fourge_context* context) {
  constexpr int kMaxThreads = 4096;
  const int threads = required(context, "context").threads;
  require(threads >= 0 && threads <= kMaxThreads, "threads is ", threads, ", but must be from 0 to ",
          kMaxThreads);
  return backend_of(context->device);
}

}  // namespace fourge

const char* fourge_last_error() { return fourge::last_error.data(); }
const char* fourge_version() { return FOURGE_VERSION; }
int fourge_gpu_count() { return fourge::gpu::device_count(); }
