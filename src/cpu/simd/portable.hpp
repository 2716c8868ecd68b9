// 128-bit vectors in plain C++, which the compiler maps to SSE2, NEON or scalars.
#pragma once

#include <array>
#include <bit>

#include "format/minifloat.hpp"

namespace fourge::cpu::portable {

static_assert(std::endian::native == std::endian::little, "codes and scales are read as 32-bit words");

struct Simd {
  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 16;
  static constexpr bool kHasByteDot = false;
  static constexpr bool kHasFp16 = false;
  using Floats [[gnu::vector_size(16)]] = float;
  using Words [[gnu::vector_size(16)]] = uint32_t;
  using Halves [[gnu::vector_size(8)]] = uint16_t;

  static FOURGE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

  static FOURGE_INLINE Words load_words(const uint8_t* at, int count) {
    Words words{};
    memcpy(&words, at, count * sizeof(uint32_t));
    return words;
  }

  static FOURGE_INLINE Words load_high_halves(const void* at) {
    Halves halves;
    memcpy(&halves, at, sizeof(halves));
    return __builtin_convertvector(halves, Words) << 16;
  }

  static FOURGE_INLINE void store_high_halves(void* at, Words words) {
    const Halves halves = __builtin_convertvector(words >> 16, Halves);
    memcpy(at, &halves, sizeof(halves));
  }

  static FOURGE_INLINE Words every_fourth_word(const uint8_t* at, uint32_t first) {
    const auto word = [&](size_t lane) { return load_words(at + 4 * (4 * lane + first), 1)[0]; };
    return Words{word(0), word(1), word(2), word(3)};
  }

  template <bool kHigh>
  static FOURGE_INLINE Words zip_words(Words a, Words b) {
    return kHigh ? Words{a[2], b[2], a[3], b[3]} : Words{a[0], b[0], a[1], b[1]};
  }

  template <bool kOdd>
  static FOURGE_INLINE Words unzip_parts(Words a, Words b) {
    return kOdd ? b : a;
  }

  static FOURGE_INLINE bool any_top_bit(Words words) {
    return ((words[0] | words[1] | words[2] | words[3]) & 0x80808080) != 0;
  }

  // Moved to a float's exponent and mantissa, codes 2 to 7 are right; 0 and 1 read as 0.5 and 0.75.
  static FOURGE_INLINE Floats e2m1(Words words) {
    const auto normal = bit_cast<Floats>(((words & 7) << 22) + bits_of(0.5F));
    const Floats subnormal = normal + normal - 1;
    return bit_cast<Floats>(bit_cast<Words>(smaller(normal, subnormal)) | (words & 8) << 28);
  }
};

}  // namespace fourge::cpu::portable
