// The formats and activations in fp64, from their definitions. It shares no code with the library.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>
#include <span>

#include "fourge/fourge.h"

namespace reference {

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A sign, an exponent and a mantissa, with subnormals. Codes above `largest` are not numbers.
struct FloatFormat {
  int exponent_bits, mantissa_bits;
  uint32_t largest;

  [[nodiscard]] uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }

  [[nodiscard]] double decode(uint32_t code) const {
    const uint32_t magnitude = code % sign();
    if (magnitude > largest) return kNan;
    const int exponent = static_cast<int>(magnitude >> mantissa_bits);
    const double fraction = std::ldexp(magnitude % (1U << mantissa_bits), -mantissa_bits);
    const double value =
        exponent == 0 ? std::ldexp(fraction, 1 - bias()) : std::ldexp(1 + fraction, exponent - bias());
    return (code & sign()) != 0 ? -value : value;
  }

  // Nearest, ties to even, saturating: a search between the codes' values.
  [[nodiscard]] uint32_t encode(double value) const {
    const double magnitude = std::abs(value);
    uint32_t low = 0;
    uint32_t high = largest;
    while (high - low > 1) {
      const uint32_t middle = (low + high) / 2;
      (decode(middle) <= magnitude ? low : high) = middle;
    }
    const double halfway = (decode(low) + decode(high)) / 2;
    const bool up = magnitude > halfway || (magnitude == halfway && high % 2 == 0);
    return (up ? high : low) | (std::signbit(value) ? sign() : 0);
  }
};

inline constexpr FloatFormat kE2m1{2, 1, 7};
inline constexpr FloatFormat kE4m3{4, 3, 0x7E};
inline constexpr FloatFormat kE5m2{5, 2, 0x7B};
inline constexpr FloatFormat kFp16{5, 10, 0x7BFF};
inline constexpr FloatFormat kBf16{8, 7, 0x7F7F};

inline double e8m0(uint32_t byte) {
  return byte == 255 ? kNan : std::ldexp(1.0, static_cast<int>(byte) - 127);
}

inline double block_scale(fourge_type format, uint32_t byte) {
  return format == FOURGE_NVFP4 ? kE4m3.decode(byte) : e8m0(byte);
}

inline int64_t tiled_index(int64_t row, int64_t block, int64_t blocks_per_row) {
  const int64_t tiles = (blocks_per_row + 3) / 4;
  return 512 * (row / 128 * tiles + block / 4) + 16 * (row % 32) + 4 * (row % 128 / 32) + block % 4;
}

inline double activate(fourge_activation activation, double v) {
  switch (activation) {
    case FOURGE_GELU_TANH:
      return v * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v))) / 2;
    case FOURGE_GELU:
      return v * std::erfc(-v / std::numbers::sqrt2) / 2;
    case FOURGE_SILU:
      return v / (1 + std::exp(-v));
    case FOURGE_RELU:
      return std::max(v, 0.0);
    case FOURGE_RELU2:
      return v * std::max(v, 0.0);
    default:
      return v;
  }
}

// A column of the gated result, from a row of Z.
inline double gated(const fourge_gate& options, fourge_activation activation, std::span<const double> z,
                    int64_t column) {
  const int64_t run = options.interleave == 0 ? std::ssize(z) / 2 : options.interleave;
  const int64_t first = column / run * 2 * run + column % run;
  const double limit = options.clamp;
  const double gate = std::min(z[first + (options.up_first != 0 ? run : 0)], limit);
  const double up = std::clamp(z[first + (options.up_first != 0 ? 0 : run)], -limit, limit);
  const double alpha = activation == FOURGE_SILU ? options.alpha : 1;
  return activate(activation, alpha * gate) / alpha * (up + options.up_offset);
}

}  // namespace reference
