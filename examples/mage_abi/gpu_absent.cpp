#include <stdexcept>

#include "memory.hpp"

mage::Allocator mage::gpu_allocator(int /*device*/) {
  throw std::runtime_error("this library was built without CUDA");
}
