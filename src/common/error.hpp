// Failures travel as exceptions up to the C API, which turns them into a status and a message.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "fourge/fourge.h"

namespace fourge {

class Error : public std::runtime_error {
 public:
  Error(fourge_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] fourge_status status() const { return status_; }

 private:
  fourge_status status_;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(fourge_status status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

// The message names the argument, its value and the rule; the C API puts the operation before it.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(FOURGE_INVALID_ARGUMENT, parts...);
}

}  // namespace fourge
