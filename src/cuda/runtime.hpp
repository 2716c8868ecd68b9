// The CUDA runtime, as the back end uses it.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "cuda/device.hpp"
#include "fourge/fourge.h"

namespace fourge::gpu {

void check(cudaError_t result, const char* doing);
const Device& device_at(int index);

void* driver_address(const char* name);

// Looked up at run time, so that the library loads where there is no driver.
template <class Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(driver_address(name));
}

// A number that scratch memory will not hold by chance.
uint64_t fresh_flag();

struct Launch {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

// The caller's stream. Its device is current for as long as this lives.
class Queue {
 public:
  explicit Queue(const fourge_context& context);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  [[nodiscard]] const Device& device() const { return device_; }
  void clear(void* memory, size_t bytes) const;

  // From sm_90 a kernel may start before the one ahead of it has ended, so it must call
  // wait_for_earlier_kernels() before it writes global memory, or reads what may be changing.
  template <class Parameters>
  void launch(void (*kernel)(Parameters), const Launch& shape, const Parameters& parameters) const {
    launch_untyped(reinterpret_cast<const void*>(kernel), shape, &parameters);
  }

 private:
  void launch_untyped(const void* kernel, const Launch& shape, const void* parameters) const;
  void allow_all_shared_memory(const void* kernel) const;

  const Device& device_;
  int index_;
  CUcontext previous_ = nullptr;
  decltype(&cuCtxSetCurrent) set_context_ = nullptr;
  cudaStream_t stream_;
};

}  // namespace fourge::gpu
