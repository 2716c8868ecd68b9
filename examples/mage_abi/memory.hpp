// Scratch memory for one call at a time. Failures are exceptions.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace mage {

// Freed in the order of its stream, so the work that uses it may still be queued.
using Scratch = std::unique_ptr<void, std::function<void(void*)>>;
using Allocator = std::function<Scratch(size_t bytes, void* stream)>;

Allocator gpu_allocator(int device);

}  // namespace mage
