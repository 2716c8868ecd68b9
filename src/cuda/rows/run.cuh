// A run is the 16 adjacent values of a row that one thread loads, transforms and stores.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/product.hpp"

namespace fourge::gpu {

inline constexpr int kRun = 16;

struct Run {
  float values[kRun];

  FOURGE_DEVICE float& operator[](int i) { return values[i]; }
  FOURGE_DEVICE float operator[](int i) const { return values[i]; }

  // The largest magnitude_bits(), which a NaN or an infinity wins.
  [[nodiscard]] FOURGE_DEVICE uint32_t peak() const {
    uint32_t bits = 0;
#pragma unroll
    for (const float value : values) bits = max(bits, magnitude_bits(value));
    return bits;
  }

  [[nodiscard]] FOURGE_DEVICE uint32_t finite_peak() const {
    uint32_t bits = peak();
    if (bits < kInfinityBits) return bits;
    bits = 0;
#pragma unroll
    for (const float value : values) bits = max(bits, is_finite(value) ? magnitude_bits(value) : 0);
    return bits;
  }
};

// Where a run starts.
struct Place {
  int batch, row, column;
};

template <class Pair>
FOURGE_DEVICE void load_sixteen_bit(const uint4* source, Run& run) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 chunk = source[half];
    const uint32_t words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      run[8 * half + 2 * i] = __low2float(bit_cast<Pair>(words[i]));
      run[8 * half + 2 * i + 1] = __high2float(bit_cast<Pair>(words[i]));
    }
  }
}

template <class Element>
FOURGE_DEVICE void store_sixteen_bit(uint4* target, const Run& run) {
  const auto pair = [&](int i) { return Element::pack(run[2 * i], run[2 * i + 1]); };
  target[0] = {pair(0), pair(1), pair(2), pair(3)};
  target[1] = {pair(4), pair(5), pair(6), pair(7)};
}

FOURGE_DEVICE char* address_of(const fourge_tensor& t, Place at) {
  return static_cast<char*>(t.data) + element_index(t, at.batch, at.row, at.column) * element_bytes(t.type);
}

// From a plain tensor. Columns past its last read as zero.
FOURGE_DEVICE Run load_run(const fourge_tensor& t, Place at) {
  Run run{};
  if (at.column >= t.columns) return run;
  const char* source = address_of(t, at);
  if (t.column_stride != 1 || at.column + kRun > t.columns || !is_aligned(source, 16)) {
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      run[i] = at.column + i < t.columns ? load_element(t, at.batch, at.row, at.column + i) : 0;
  } else if (t.type == FOURGE_BF16) {
    load_sixteen_bit<__nv_bfloat162>(reinterpret_cast<const uint4*>(source), run);
  } else if (t.type == FOURGE_FP16) {
    load_sixteen_bit<__half2>(reinterpret_cast<const uint4*>(source), run);
  } else {
#pragma unroll
    for (int i = 0; i < kRun; i += 4) {
      const float4 chunk = reinterpret_cast<const float4*>(source)[i / 4];
      run[i] = chunk.x, run[i + 1] = chunk.y, run[i + 2] = chunk.z, run[i + 3] = chunk.w;
    }
  }
  return run;
}

// To a plain tensor. Columns past its last are dropped.
FOURGE_DEVICE void store_run(const fourge_tensor& t, Place at, const Run& run) {
  if (at.column >= t.columns) return;
  char* target = address_of(t, at);
  if (t.column_stride != 1 || at.column + kRun > t.columns || !is_aligned(target, 16)) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (at.column + i < t.columns) store_element(t, at.batch, at.row, at.column + i, run[i]);
    }
  } else if (t.type == FOURGE_BF16) {
    store_sixteen_bit<Bf16Element>(reinterpret_cast<uint4*>(target), run);
  } else if (t.type == FOURGE_FP16) {
    store_sixteen_bit<Fp16Element>(reinterpret_cast<uint4*>(target), run);
  } else {
#pragma unroll
    for (int i = 0; i < kRun; i += 4)
      reinterpret_cast<float4*>(target)[i / 4] = {run[i], run[i + 1], run[i + 2], run[i + 3]};
  }
}

}  // namespace fourge::gpu
