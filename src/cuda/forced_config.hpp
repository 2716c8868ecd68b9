// What a caller's `config` says: a kernel's name, and positive numbers after colons.
#pragma once

#include <array>
#include <charconv>
#include <string_view>

#include "common/error.hpp"

namespace fourge::gpu {

struct ForcedConfig {
  std::string_view name;
  std::array<int, 2> numbers{};  // 0 where none is given
};

inline ForcedConfig parse_config(std::string_view text, int most_numbers) {
  ForcedConfig forced{text.substr(0, text.find(':'))};
  const char* at = text.data() + forced.name.size();
  const char* end = text.data() + text.size();
  for (int i = 0; at != end; ++i) {
    const bool allowed = i < most_numbers && *at == ':';
    if (allowed) at = std::from_chars(at + 1, end, forced.numbers.at(i)).ptr;
    require(allowed && forced.numbers.at(i) > 0, "config is '", text,
            "', but what follows the colon must be a positive number of splits");
  }
  return forced;
}

}  // namespace fourge::gpu
