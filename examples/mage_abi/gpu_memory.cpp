// CUDA's stream-ordered allocator never waits for the device, keeps streams apart and can be captured.
#include <cuda_runtime_api.h>

#include <cstdint>
#include <limits>
#include <stdexcept>

#include "memory.hpp"

namespace mage {
namespace {

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// The default stream means that of the current device.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device) : device_(device), previous_(device) {
    // A failure here shows again in the call that follows.
    cudaGetDevice(&previous_);
    cudaSetDevice(device_);
  }
  ~CurrentDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;

 private:
  int device_, previous_;
};

// The device's default pool gives its memory back at every synchronisation; this one keeps it.
std::shared_ptr<CUmemPoolHandle_st> make_pool(int device) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, device};
  cudaMemPool_t handle = nullptr;
  check(cudaMemPoolCreate(&handle, &properties));
  std::shared_ptr<CUmemPoolHandle_st> pool(handle, cudaMemPoolDestroy);
  uint64_t kept_bytes = std::numeric_limits<uint64_t>::max();
  check(cudaMemPoolSetAttribute(handle, cudaMemPoolAttrReleaseThreshold, &kept_bytes));
  return pool;
}

}  // namespace

Allocator gpu_allocator(int device) {
  const CurrentDevice current(device);
  return [device, pool = make_pool(device)](size_t bytes, void* handle) {
    auto* stream = static_cast<cudaStream_t>(handle);
    const CurrentDevice allocating(device);
    void* memory = nullptr;
    check(cudaMallocFromPoolAsync(&memory, bytes, pool.get(), stream));
    return Scratch(memory, [device, stream](void* used) {
      const CurrentDevice freeing(device);
      cudaFreeAsync(used, stream);
    });
  };
}

}  // namespace mage
