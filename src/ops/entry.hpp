// What every entry point of the C API does around its own work.
#pragma once

#include <exception>

#include "common/backend.hpp"
#include "common/error.hpp"

namespace fourge {

fourge_status record_failure(fourge_status status, const char* operation, const char* message) noexcept;

template <class Body>
fourge_status guarded(const char* operation, const Body& body) noexcept {
  try {
    body();
    return FOURGE_OK;
  } catch (const Error& error) {
    return record_failure(error.status(), operation, error.what());
  } catch (const std::exception& error) {
    return record_failure(FOURGE_RUNTIME_ERROR, operation, error.what());
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(FOURGE_INVALID_ARGUMENT, name, " is NULL");
  return *pointer;
}

const Backend& backend_of(int device);
const Backend& backend_of(const fourge_context* context);

}  // namespace fourge
