// What the row-wise kernel can write. kernel.cuh describes the interface.
#pragma once

#include "cuda/rows/codecs.cuh"

namespace fourge::gpu {

// For writers whose rows have no scale.
struct Unscaled {
  [[nodiscard]] FOURGE_DEVICE bool needs_peak() const { return false; }
  [[nodiscard]] FOURGE_DEVICE uint32_t peak(const Run& /*run*/) const { return 0; }
  [[nodiscard]] FOURGE_DEVICE float begin(Place /*at*/, uint32_t /*peak*/) const { return 1; }
};

struct PlainWriter : Unscaled {
  fourge_tensor out;

  FOURGE_DEVICE void write(Place at, const Run& run, float /*scale*/) const { store_run(out, at, run); }
};

// An fp32 row as two bf16 rows whose sum keeps 16 bits: as fast as TF32, and closer.
struct SplitWriter : Unscaled {
  fourge_tensor out;

  FOURGE_DEVICE void write(Place at, const Run& run, float /*scale*/) const {
    Run high;
    Run low;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      high[i] = is_finite(run[i]) ? float_of(bits_of(run[i]) & 0xFFFF0000) : run[i];
      low[i] = is_finite(run[i]) ? run[i] - high[i] : 0;
    }
    store_run(out, {at.batch, 2 * at.row, at.column}, high);
    store_run(out, {at.batch, 2 * at.row + 1, at.column}, low);
  }
};

FOURGE_DEVICE void store_row_scale(const fourge_tensor& out, Place at, float scale) {
  if (at.column == 0 && out.global_scale != nullptr)
    out.global_scale[global_scale_index(out, at.batch, at.row)] = scale;
}

struct W4a8Writer {
  fourge_tensor out;

  [[nodiscard]] FOURGE_DEVICE bool needs_peak() const { return true; }
  [[nodiscard]] FOURGE_DEVICE uint32_t peak(const Run& run) const { return run.peak(); }

  // Returns what multiplies the values. A NaN scale spoils all of a bad token's outputs.
  [[nodiscard]] FOURGE_DEVICE float begin(Place at, uint32_t peak) const {
    const float scale =
        peak < kInfinityBits ? larger(float_of(peak) / W4a8::kPeak, 0x1p-126F) : float_of(kNanBits);
    store_row_scale(out, at, scale);
    return 1 / scale;
  }

  FOURGE_DEVICE void write(Place at, const Run& run, float multiplier) const {
    store_w4a8(out, at, run, multiplier);
  }
};

// The block of each row zeroes a share of the padding rows in the last band of scale tiles.
FOURGE_DEVICE void zero_padding_rows(const fourge_tensor& t, Place at) {
  const int rows = t.rows;
  const int blocks = scale_tiles_per_row(t) * ScaleTile::kBlocks;
  for (int64_t row = int64_t{rows} + at.row; row < round_up(rows, ScaleTile::kRows); row += rows) {
    uint8_t* scales = row_scales(t, at.batch, row);
    for (int block = threadIdx.x; block < blocks; block += blockDim.x) scales[scale_offset(block)] = 0;
  }
}

template <class Format>
struct Fp4Writer {
  fourge_tensor out;
  bool computes_row_scales;  // else the global scale is already in `out`

  [[nodiscard]] FOURGE_DEVICE bool needs_peak() const { return computes_row_scales; }
  [[nodiscard]] FOURGE_DEVICE uint32_t peak(const Run& run) const { return run.finite_peak(); }

  [[nodiscard]] FOURGE_DEVICE float begin(Place at, uint32_t peak) const {
    zero_padding_rows(out, at);
    if (!computes_row_scales) return global_scale(out, at.batch, at.row);
    const float scale = Format::global_scale(float_of(peak));
    store_row_scale(out, at, scale);
    return scale;
  }

  FOURGE_DEVICE void write(Place at, const Run& run, float global) const {
    store_fp4(out, at, encode_fp4<Format>(run, out.block, global));
  }
};

// w4a4's activations: quantized, and expanded again to bf16, which holds them exactly.
template <class Format>
struct W4a4Writer {
  fourge_tensor out;
  fourge_type format;
  int block;
  const float* input_scale;

  [[nodiscard]] FOURGE_DEVICE bool needs_peak() const { return format == FOURGE_NVFP4; }
  [[nodiscard]] FOURGE_DEVICE uint32_t peak(const Run& run) const { return run.finite_peak(); }

  [[nodiscard]] FOURGE_DEVICE float begin(Place at, uint32_t peak) const {
    const float scale = token_scale<Format>(input_scale, float_of(peak));
    store_row_scale(out, at, scale);
    return scale;
  }

  FOURGE_DEVICE void write(Place at, const Run& run, float global) const {
    store_run(out, at, encode_fp4<Format>(run, block, global).decode(format));
  }
};

}  // namespace fourge::gpu
