// The GPU back end of a build without CUDA.
#include "common/backend.hpp"
#include "common/error.hpp"

namespace fourge::gpu {

const Backend& backend() {
  fail(FOURGE_UNSUPPORTED, "this build of Fourge has no GPU kernels; reinstall it with nvcc on the PATH");
}

int device_count() { return 0; }

}  // namespace fourge::gpu
