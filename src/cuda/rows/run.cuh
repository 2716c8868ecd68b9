// A run is the 16 adjacent values of a row that one thread loads, transforms and stores.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/primitives.cuh"
#include "cuda/product.hpp"

namespace fourge::gpu {

inline constexpr int kRun = 16;

// Unlike fmaxf, it keeps a NaN.
FOURGE_DEVICE float larger_magnitude(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(fabsf(a)), "f"(fabsf(b)));
  return result;
}

struct Run {
  float values[kRun];

  FOURGE_DEVICE float& operator[](int i) { return values[i]; }
  FOURGE_DEVICE float operator[](int i) const { return values[i]; }

  // The largest magnitude_bits(), which a NaN or an infinity wins.
  [[nodiscard]] FOURGE_DEVICE uint32_t peak() const {
    float even = values[0];
    float odd = values[1];
#pragma unroll
    for (int i = 2; i < kRun; i += 2) {
      even = larger_magnitude(even, values[i]);
      odd = larger_magnitude(odd, values[i + 1]);
    }
    return bits_of(larger_magnitude(even, odd));
  }

  [[nodiscard]] FOURGE_DEVICE uint32_t finite_peak() const {
    uint32_t bits = peak();
    if (bits < kInfinityBits) return bits;
    bits = 0;
#pragma unroll
    for (const float value : values) bits = max(bits, is_finite(value) ? magnitude_bits(value) : 0);
    return bits;
  }

  // These round once each and are never contracted, so every kernel gets the same bits from them.
  FOURGE_DEVICE void operator+=(const Run& other) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = __fadd_rn(values[i], other[i]);
  }

  FOURGE_DEVICE void operator*=(const Run& other) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = __fmul_rn(values[i], other[i]);
  }

  FOURGE_DEVICE void operator*=(float factor) {
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, factor);
  }

  FOURGE_DEVICE void operator-=(float amount) {
#pragma unroll
    for (float& value : values) value = __fsub_rn(value, amount);
  }

  FOURGE_DEVICE void zero_from(int count) {
    if (count >= kRun) return;
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = i < count ? values[i] : 0;
  }
};

// Where a run starts.
struct Place {
  int batch, row, column;
};

// How many of a tensor's columns lie at or after a place; it may be negative.
FOURGE_DEVICE int columns_from(const fourge_tensor& t, Place at) {
  return static_cast<int>(t.columns) - at.column;
}

// A run as it lies in memory, in elements of the unsigned type `Bits`.
template <class Bits>
struct PackedRun {
  static constexpr int kPerWord = 4 / sizeof(Bits);
  static constexpr int kWords = kRun / kPerWord;

  uint32_t words[kWords];

  static FOURGE_DEVICE Bits* address(const fourge_tensor& t, Place at) {
    return static_cast<Bits*>(t.data) +
           element_index(t, static_cast<uint32_t>(at.batch), static_cast<uint32_t>(at.row), at.column);
  }

  // A `Last` read does not push what is still wanted out of L2.
  template <bool Last = false>
  static FOURGE_DEVICE PackedRun load_aligned(const Bits* source) {
    PackedRun run;
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4* address = reinterpret_cast<const uint4*>(source) + i / 4;
      const uint4 chunk = Last ? __ldcs(address) : *address;
      run.words[i] = chunk.x, run.words[i + 1] = chunk.y, run.words[i + 2] = chunk.z,
      run.words[i + 3] = chunk.w;
    }
    return run;
  }

  // Columns past the tensor's last read as zero.
  static FOURGE_DEVICE PackedRun load(const fourge_tensor& t, Place at) {
    const Bits* source = address(t, at);
    const int count = columns_from(t, at);
    if (t.column_stride == 1 && count >= kRun && is_aligned(source, 16)) return load_aligned(source);
    PackedRun run{};
    int64_t stride = t.column_stride;
    asm volatile("" : "+l"(stride));  // or its multiples are hoisted out of loops, into many registers
#pragma unroll
    for (int i = 0; i < kRun; ++i, source += stride) {
      if (i < count) run.words[i / kPerWord] |= uint32_t{*source} << shift_of(i);
    }
    return run;
  }

  FOURGE_DEVICE void store_aligned(Bits* target) const {
#pragma unroll
    for (int i = 0; i < kWords; i += 4)
      reinterpret_cast<uint4*>(target)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
  }

  // The first `count` elements. With an `interleave`, as many columns are skipped after each so many.
  FOURGE_DEVICE void store(const fourge_tensor& t, Place at, int count, int interleave = 0) const {
    Bits* target = address(t, at);
    if (t.column_stride == 1 && count >= kRun && interleave % kRun == 0 && is_aligned(target, 16))
      return store_aligned(target);
    int64_t stride = t.column_stride;
    asm volatile("" : "+l"(stride));
#pragma unroll
    for (int i = 0; i < kRun; ++i, target += stride) {
      if (i < count)
        target[(i & -interleave) * stride] = static_cast<Bits>(words[i / kPerWord] >> shift_of(i));
    }
  }

 private:
  static FOURGE_DEVICE int shift_of(int element) { return element % kPerWord * (32 / kPerWord); }
};

using SixteenBitRun = PackedRun<uint16_t>;

FOURGE_DEVICE Run widen(fourge_type type, const SixteenBitRun& packed) {
  Run run;
  if (type == FOURGE_BF16) {
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      run[i] = float_of(i % 2 == 0 ? packed.words[i / 2] << 16 : packed.words[i / 2] & 0xFFFF0000);
  } else {
#pragma unroll
    for (int i = 0; i < kRun; i += 2) {
      const float2 pair = __half22float2(bit_cast<__half2>(packed.words[i / 2]));
      run[i] = pair.x, run[i + 1] = pair.y;
    }
  }
  return run;
}

FOURGE_DEVICE SixteenBitRun narrow_run(fourge_type type, const Run& run) {
  SixteenBitRun packed;
  if (type == FOURGE_BF16) {
#pragma unroll
    for (int i = 0; i < kRun; i += 2)
      packed.words[i / 2] = bit_cast<uint32_t>(__floats2bfloat162_rn(run[i], run[i + 1]));
  } else {
#pragma unroll
    for (int i = 0; i < kRun; i += 2)
      packed.words[i / 2] = bit_cast<uint32_t>(__floats2half2_rn(run[i], run[i + 1]));
  }
  return packed;
}

FOURGE_DEVICE void round_run(fourge_type plain, Run& run) {
  if (plain == FOURGE_BF16) {
    // A pair whose low half is zero is an fp32 already.
#pragma unroll
    for (float& value : run.values) value = bit_cast<float>(__floats2bfloat162_rn(0, value));
  } else if (plain == FOURGE_FP16) {
    run = widen(FOURGE_FP16, narrow_run(FOURGE_FP16, run));
  }
}

// From a plain tensor. Columns past its last read as zero.
FOURGE_DEVICE Run load_run(const fourge_tensor& t, Place at) {
  if (columns_from(t, at) <= 0) return {};
  if (t.type == FOURGE_FP32) return bit_cast<Run>(PackedRun<uint32_t>::load(t, at));
  return widen(t.type, SixteenBitRun::load(t, at));
}

// To a plain tensor, as PackedRun::store() places it.
FOURGE_DEVICE void store_run(const fourge_tensor& t, Place at, const Run& run, int count,
                             int interleave = 0) {
  if (t.type == FOURGE_FP32) return bit_cast<PackedRun<uint32_t>>(run).store(t, at, count, interleave);
  narrow_run(t.type, run).store(t, at, count, interleave);
}

// Columns past the tensor's last are dropped.
FOURGE_DEVICE void store_run(const fourge_tensor& t, Place at, const Run& run) {
  if (columns_from(t, at) > 0) store_run(t, at, run, columns_from(t, at));
}

// The place in a broadcast tensor that applies to a place in `target`.
FOURGE_DEVICE Place broadcast_place(const fourge_tensor& broadcast, const fourge_tensor& target, Place at) {
  const RowIndex index = broadcast_row(broadcast, target, at.batch, at.row);
  return {static_cast<int>(index.batch), static_cast<int>(index.row), at.column};
}

// Brings the start of a run of a plain or 8-bit tensor into L1.
FOURGE_DEVICE void prefetch_run(const fourge_tensor& t, Place at) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(
      static_cast<char*>(t.data) + element_index(t, at.batch, at.row, at.column) * element_bytes(t.type)));
}

// One thread's call brings a whole row of a plain or 8-bit tensor into L2, if it is contiguous.
FOURGE_DEVICE void prefetch_row(const fourge_tensor& t, Place at) {
  constexpr int kMostBytes = 8 << 20;
  const int bytes = static_cast<int>(t.columns) * element_bytes(t.type) / 16 * 16;
  if (t.type == FOURGE_NONE || !has_aligned_rows(t) || bytes <= 0 || bytes > kMostBytes) return;
  prefetch_to_l2(static_cast<char*>(t.data) + element_index(t, at.batch, at.row, 0) * element_bytes(t.type),
                 bytes);
}

}  // namespace fourge::gpu
