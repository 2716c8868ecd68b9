// Runs to and from the quantized types. Encoding is done by whole warps, in which lanes 2i and 2i + 1
// hold the halves of an aligned 32 columns of one row.
#pragma once

#include <cuda_fp8.h>

#include <type_traits>

#include "cuda/rows/block_scales.cuh"

namespace fourge::gpu {

// Eight finite values times `multiplier`, as E2M1::encode() gives them, two at a time. The products are
// cut to bf16, with a last bit that says whether any were dropped, so that ties stay ties. A magnitude's
// code is then the least of three lines through it, each rounded by a sum whose last place is one code:
// 2y up to 2, y + 2 up to 4, and y / 2 + 4 up to 6.
FOURGE_DEVICE uint32_t encode_e2m1_word(const float* values, float multiplier) {
  constexpr float kRounder = 128;
  constexpr uint32_t kRounderBits = 0x43004300;
  constexpr uint32_t kSigns = 0x80008000;
  const auto both = [](float value) { return __float2bfloat162_rn(value); };
  uint32_t magnitudes = 0;
  uint32_t signs = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t low = bits_of(__fmul_rn(values[i], multiplier));
    const uint32_t high = bits_of(__fmul_rn(values[i + 4], multiplier));
    const uint32_t cut = permute_bytes(low, high, 0x7632);
    const uint32_t inexact = __vminu2(permute_bytes(low, high, 0x5410), 0x00010001);
    const __nv_bfloat162 y = __hmin2(bit_cast<__nv_bfloat162>((cut | inexact) & ~kSigns), both(E2M1::kMax));
    const auto line = [&](float slope, float start) {
      return bit_cast<uint32_t>(__hfma2(y, both(slope), both(kRounder + start)));
    };
    magnitudes += (__vimin3_u16x2(line(2, 0), line(1, 2), line(0.5F, 4)) - kRounderBits) << 4 * i;
    signs = signs >> 4 | (cut & kSigns);
  }
  return magnitudes | signs;
}

using EightBitRun = PackedRun<uint8_t>;

// They saturate, and a NaN becomes 0x7F.
template <class Element>
FOURGE_DEVICE EightBitRun encode_eight_bit(const Run& run) {
  EightBitRun packed;
#pragma unroll
  for (int i = 0; i < kRun; i += 4) {
#if __CUDA_ARCH__ >= 890
    using Four = std::conditional_t<std::is_same_v<Element, E5M2>, __nv_fp8x4_e5m2, __nv_fp8x4_e4m3>;
    packed.words[i / 4] = Four(float4{run[i], run[i + 1], run[i + 2], run[i + 3]}).__x;
#else
    packed.words[i / 4] = Element::encode(run[i]) | Element::encode(run[i + 1]) << 8 |
                          Element::encode(run[i + 2]) << 16 | Element::encode(run[i + 3]) << 24;
#endif
  }
  return packed;
}

FOURGE_DEVICE Run decode_eight_bit(fourge_type type, const EightBitRun& packed) {
  SixteenBitRun halves;
#pragma unroll
  for (int i = 0; i < SixteenBitRun::kWords; ++i) {
    const auto pair = static_cast<uint16_t>(packed.words[i / 2] >> 16 * (i % 2));
    halves.words[i] = is_e5m2(type) ? permute_bytes(pair, 0, 0x1404)  // the top byte of an fp16
                                    : bit_cast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
  }
  return widen(FOURGE_FP16, halves);
}

// What a block's values are multiplied by, and the scale that undoes it.
struct BlockScaling {
  float multiplier;
  uint8_t scale;
  bool usable;  // else the codes are zero

  template <class Format>
  static FOURGE_DEVICE BlockScaling in(uint32_t peak, float global) {
    const BlockEncoder<Format> encoder(peak, global);
    return {encoder.reciprocal(), encoder.scale(), encoder.usable()};
  }
};

FOURGE_DEVICE BlockScaling scale_block(fourge_type type, int block, const Run& run, float global) {
  uint32_t peak = run.peak();
  if (type == FOURGE_NVFP4) return BlockScaling::in<Nvfp4>(peak, global);
  if (block > kRun) peak = max(peak, __shfl_xor_sync(kAllLanes, peak, 1));
  if (type == FOURGE_MXFP4) return BlockScaling::in<Mxfp4>(peak, global);
  if (type == FOURGE_MXFP8) return BlockScaling::in<Microscaling<E4M3>>(peak, global);
  return BlockScaling::in<Microscaling<E5M2>>(peak, global);
}

struct Fp4Run {
  uint32_t words[2];

  static FOURGE_DEVICE Fp4Run encode(const Run& run, const BlockScaling& scaling) {
    const uint32_t low = encode_e2m1_word(run.values, scaling.multiplier);
    const uint32_t high = encode_e2m1_word(run.values + 8, scaling.multiplier);
    return {{scaling.usable ? low : 0, scaling.usable ? high : 0}};
  }

  // A code's magnitude, moved to the bottom of an fp32's exponent, is its value x 2^-126.
  [[nodiscard]] FOURGE_DEVICE Run decode() const {
    Run run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const auto top = static_cast<int32_t>(words[i / 8] << (28 - 4 * (i % 8)));
      run[i] = __fmul_rn(float_of(top >> 6 & 0x81C00000), 0x1p126F);
    }
    return run;
  }

  static FOURGE_DEVICE uint8_t* address(const fourge_tensor& t, Place at) {
    const uint32_t row = at.batch * static_cast<uint32_t>(t.rows) + at.row;
    return static_cast<uint8_t*>(t.data) + uint64_t{row} * (static_cast<uint32_t>(t.columns) / 2) +
           static_cast<uint32_t>(at.column) / 2;
  }

  static FOURGE_DEVICE Fp4Run load(const fourge_tensor& t, Place at) {
    const uint8_t* codes = address(t, at);
    if (is_aligned(t.data, 8)) return bit_cast<Fp4Run>(*reinterpret_cast<const uint2*>(codes));
    Fp4Run run;
    memcpy(run.words, codes, sizeof(run.words));
    return run;
  }

  FOURGE_DEVICE void store(const fourge_tensor& t, Place at) const {
    uint8_t* codes = address(t, at);
    if (is_aligned(t.data, 8)) {
      *reinterpret_cast<uint2*>(codes) = {words[0], words[1]};
    } else {
#pragma unroll 1
      for (int i = 0; i < 8; ++i) codes[i] = permute_bytes(words[0], words[1], i);
    }
  }
};

// To a 4-bit or 8-bit tensor, whose type comes apart so that a caller may make it a constant. Only lanes
// that are `inside` it write.
FOURGE_DEVICE void store_quantized(fourge_type type, const fourge_tensor& t, Place at, Run run, float global,
                                   bool inside) {
  const BlockScaling scaling = is_fp8(type) ? BlockScaling{Fp8Encoder<E4M3>(global).reciprocal(), 0, true}
                                            : scale_block(type, t.block, run, global);
  if (!inside) return;
  if (is_fp4(type)) {
    Fp4Run::encode(run, scaling).store(t, at);
  } else {
#pragma unroll
    for (float& value : run.values)
      value = fmaf(value, 0, __fmul_rn(value, scaling.multiplier));  // an infinity becomes NaN
    EightBitRun codes = is_e5m2(type) ? encode_eight_bit<E5M2>(run) : encode_eight_bit<E4M3>(run);
    if (!scaling.usable) codes = {};
    codes.store(t, at, columns_from(t, at));
  }
  if (!is_fp8(type)) store_block_scale(t, at, block_shift(type, t), scaling.scale);
}

FOURGE_DEVICE void store_row_scale(const fourge_tensor& out, Place at, float scale) {
  if (at.column == 0 && out.global_scale != nullptr)
    out.global_scale[global_scale_index(out, at.batch, at.row)] = scale;
}

FOURGE_DEVICE uint32_t* w4a8_group(const fourge_tensor& t, Place at) {
  const uint32_t row = at.batch * static_cast<uint32_t>(t.rows) + at.row;
  return reinterpret_cast<uint32_t*>(static_cast<uint8_t*>(t.data) + row * W4a8::row_bytes(t.columns) +
                                     (at.column & -W4a8::kGroup));
}

FOURGE_DEVICE EightBitRun load_w4a8(const fourge_tensor& t, Place at) {
  const int unit = at.column % W4a8::kGroup / 4;
  const uint32_t* first = w4a8_group(t, at) + unit % 16 * 4 + unit / 16;
  return {{first[0], first[4], first[8], first[12]}};
}

FOURGE_DEVICE void exchange(uint32_t& low, uint32_t& high, int lanes_apart) {
  const bool upper = (lane_index() & lanes_apart) != 0;
  const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, lanes_apart);
  low = upper ? received : low;
  high = upper ? high : received;
}

// The warp's lanes hold adjacent runs of one row, and runs past the row's end hold zeros.
FOURGE_DEVICE uint4 encode_w4a8(Run run, float multiplier) {
  run *= multiplier;
  auto [units] = encode_eight_bit<E4M3>(run);
  // Lanes four apart transpose their units, so that each can store 16 adjacent bytes.
  exchange(units[0], units[1], 4);
  exchange(units[2], units[3], 4);
  exchange(units[0], units[2], 8);
  exchange(units[1], units[3], 8);
  return {units[0], units[1], units[2], units[3]};
}

FOURGE_DEVICE void store_w4a8(const fourge_tensor& t, Place at, uint4 encoded) {
  const int place = lane_index() % 16;
  if (at.column < W4a8::row_bytes(t.columns))
    reinterpret_cast<uint4*>(w4a8_group(t, at))[place % 4 * 4 + place / 4] = encoded;
}

// A run of any quantized type as it lies in memory.
struct QuantizedRun {
  EightBitRun codes;  // 4-bit ones fill half
  uint32_t scale;

  // Columns past the tensor's last read as zero.
  static FOURGE_DEVICE QuantizedRun load(const fourge_tensor& t, Place at) {
    QuantizedRun run{};
    if (columns_from(t, at) <= 0) return run;
    if (is_fp4(t.type)) {
      const Fp4Run narrow = Fp4Run::load(t, at);
      run.codes = {{narrow.words[0], narrow.words[1]}};
    } else {
      run.codes = t.type == FOURGE_W4A8 ? load_w4a8(t, at) : EightBitRun::load(t, at);
    }
    if (has_block_scales(t.type)) run.scale = *scale_address(t, at, block_shift(t.type, t));
    return run;
  }

  // Without the global scale.
  [[nodiscard]] FOURGE_DEVICE Run decode(fourge_type type) const {
    Run run =
        is_fp4(type) ? Fp4Run{{codes.words[0], codes.words[1]}}.decode() : decode_eight_bit(type, codes);
    if (has_block_scales(type)) run *= decode_scale(type, scale);
    return run;
  }
};

}  // namespace fourge::gpu
