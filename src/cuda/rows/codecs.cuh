// Runs to and from the quantized types. Encoding is done by whole warps, whose lanes hold adjacent
// runs of one row; runs past the row's end hold zeros.
#pragma once

#include "cuda/rows/run.cuh"

namespace fourge::gpu {

struct Fp4Run {
  uint32_t words[2];
  uint8_t scale;

  // Without the global scale.
  [[nodiscard]] FOURGE_DEVICE Run decode(fourge_type format) const {
    const float block_scale = decode_scale(format, scale);
    Run run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = E2M1::decode(words[i / 8] >> 4 * (i % 8)) * block_scale;
    return run;
  }
};

template <class Format>
FOURGE_DEVICE Fp4Run encode_fp4(const Run& run, int block, float global) {
  uint32_t peak = run.peak();
  if (block > kRun) peak = max(peak, __shfl_xor_sync(kAllLanes, peak, 1));
  const BlockEncoder<Format> encoder(peak, global);
  Fp4Run encoded{{0, 0}, encoder.scale()};
#pragma unroll
  for (int i = 0; i < kRun; ++i) encoded.words[i / 8] |= encoder.code(run[i]) << 4 * (i % 8);
  return encoded;
}

FOURGE_DEVICE Fp4Run load_fp4(const fourge_tensor& t, Place at) {
  const uint8_t* codes = row_codes(t, at.batch, at.row) + at.column / 2;
  Fp4Run encoded;
  encoded.scale = row_scales(t, at.batch, at.row)[scale_offset(block_at(t, at.column))];
  if (is_aligned(codes, 8)) {
    const uint2 words = *reinterpret_cast<const uint2*>(codes);
    encoded.words[0] = words.x, encoded.words[1] = words.y;
  } else {
    memcpy(encoded.words, codes, sizeof(encoded.words));
  }
  return encoded;
}

// A run past the row's end zeroes its part of the scale tile's padding.
FOURGE_DEVICE void store_fp4(const fourge_tensor& t, Place at, const Fp4Run& encoded) {
  const bool inside = at.column < t.columns;
  const int block = block_at(t, at.column);
  if (block < scale_tiles_per_row(t) * ScaleTile::kBlocks && (at.column & (t.block - 1)) == 0) {
    row_scales(t, at.batch, at.row)[scale_offset(block)] = inside ? encoded.scale : 0;
  }
  if (!inside) return;
  uint8_t* codes = row_codes(t, at.batch, at.row) + at.column / 2;
  if (is_aligned(codes, 8)) {
    *reinterpret_cast<uint2*>(codes) = {encoded.words[0], encoded.words[1]};
  } else {
    memcpy(codes, encoded.words, sizeof(encoded.words));
  }
}

FOURGE_DEVICE uint32_t* w4a8_group(const fourge_tensor& t, Place at) {
  uint8_t* row = static_cast<uint8_t*>(t.data) + (at.batch * t.rows + at.row) * W4a8::row_bytes(t.columns);
  return reinterpret_cast<uint32_t*>(row + at.column / W4a8::kGroup * W4a8::kGroup);
}

// Without the token's scale.
FOURGE_DEVICE Run load_w4a8(const fourge_tensor& t, Place at) {
  const uint32_t* group = w4a8_group(t, at);
  Run run;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const int unit = (at.column % W4a8::kGroup + i) / 4;
    run[i] = E4M3::decode(group[unit % 16 * 4 + unit / 16] >> 8 * (i % 4) & 255);
  }
  return run;
}

FOURGE_DEVICE void exchange(uint32_t& low, uint32_t& high, int lanes_apart) {
  const bool upper = (lane_index() & lanes_apart) != 0;
  const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, lanes_apart);
  low = upper ? received : low;
  high = upper ? high : received;
}

FOURGE_DEVICE void store_w4a8(const fourge_tensor& t, Place at, const Run& run, float multiplier) {
  uint32_t units[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    units[i] = Fp8Element::pack(run[4 * i] * multiplier, run[4 * i + 1] * multiplier,
                                run[4 * i + 2] * multiplier, run[4 * i + 3] * multiplier);
  }
  // Lanes four apart transpose their units, so that each can store 16 adjacent bytes.
  exchange(units[0], units[1], 4);
  exchange(units[2], units[3], 4);
  exchange(units[0], units[2], 8);
  exchange(units[1], units[3], 8);
  if (at.column >= W4a8::row_bytes(t.columns)) return;
  const int place = lane_index() % 16;
  reinterpret_cast<uint4*>(w4a8_group(t, at))[place % 4 * 4 + place / 4] = {units[0], units[1], units[2],
                                                                            units[3]};
}

}  // namespace fourge::gpu
