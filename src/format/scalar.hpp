// Arithmetic that gives the same bits on the host and on a GPU.
#pragma once

#include <cstdint>
#include <cstring>

// Always inlined: the CPU back end compiles these for several instruction sets, and the linker must
// not pick one set's copy for another.
#ifdef __CUDACC__
#define FOURGE_INLINE __host__ __device__ __forceinline__
#else
#define FOURGE_INLINE inline __attribute__((always_inline))
#endif

namespace fourge {

inline constexpr uint32_t kSignBit = 0x80000000U;
inline constexpr uint32_t kInfinityBits = 0x7F800000U;
inline constexpr uint32_t kNanBits = 0x7FC00000U;
inline constexpr float kLargestFloat = 0x1.fffffep127F;

template <class To, class From>
FOURGE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

FOURGE_INLINE uint32_t bits_of(float value) { return bit_cast<uint32_t>(value); }
FOURGE_INLINE float float_of(uint32_t bits) { return bit_cast<float>(bits); }

// As integers, magnitudes keep their order, and infinities and NaNs lie above every number.
FOURGE_INLINE uint32_t magnitude_bits(float value) { return bits_of(value) & ~kSignBit; }
FOURGE_INLINE bool is_finite(float value) { return magnitude_bits(value) < kInfinityBits; }

// For exponents from -126 to 127.
FOURGE_INLINE float power_of_two(int exponent) {
  return float_of(static_cast<uint32_t>(exponent + 127) << 23);
}

template <class T>
FOURGE_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FOURGE_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T, class U>
FOURGE_INLINE constexpr T ceil_div(T value, U divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <class T, class U>
FOURGE_INLINE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * static_cast<T>(multiple);
}

}  // namespace fourge
