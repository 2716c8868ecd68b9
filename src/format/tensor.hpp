// Where a tensor's elements and scales are.
#pragma once

#include "format/blocks.hpp"
#include "fourge/fourge.h"

namespace fourge {

// Block scales lie in tiles of 128 rows by 4 blocks.
struct ScaleTile {
  static constexpr int kRows = 128;
  static constexpr int kBlocks = 4;
  static constexpr int kBytes = kRows * kBlocks;

  // Of the four adjacent scales of a row, within its tile.
  static FOURGE_INLINE int row_offset(int row) { return row % 32 * 16 + row / 32 * 4; }
};

FOURGE_INLINE bool is_plain(fourge_type type) {
  return type == FOURGE_BF16 || type == FOURGE_FP16 || type == FOURGE_FP32;
}
FOURGE_INLINE bool is_fp4(fourge_type type) { return type == FOURGE_NVFP4 || type == FOURGE_MXFP4; }
FOURGE_INLINE bool is_fp8(fourge_type type) { return type == FOURGE_FP8 || type == FOURGE_FP8_E5M2; }
FOURGE_INLINE bool is_mxfp8(fourge_type type) { return type == FOURGE_MXFP8 || type == FOURGE_MXFP8_E5M2; }
// These have a byte an element, and strides as plain tensors do.
FOURGE_INLINE bool is_eight_bit(fourge_type type) { return is_fp8(type) || is_mxfp8(type); }
FOURGE_INLINE bool is_e5m2(fourge_type type) { return type == FOURGE_FP8_E5M2 || type == FOURGE_MXFP8_E5M2; }
FOURGE_INLINE bool has_block_scales(fourge_type type) { return is_fp4(type) || is_mxfp8(type); }
// For plain and 8-bit types.
FOURGE_INLINE int element_bytes(fourge_type type) { return type == FOURGE_FP32 ? 4 : is_plain(type) ? 2 : 1; }

FOURGE_INLINE float round_to(fourge_type plain, float value) {
  return plain == FOURGE_FP32   ? value
         : plain == FOURGE_BF16 ? Bf16::from(value).value()
                                : Fp16::from(value).value();
}

// The limits on sizes let these count in 32 unsigned bits, which takes a GPU far fewer instructions.
FOURGE_INLINE uint32_t narrow(int64_t count) { return static_cast<uint32_t>(count); }

FOURGE_INLINE int64_t blocks_per_row(const fourge_tensor& t) {
  return narrow(t.columns) >> (t.block == 16 ? 4 : 5);
}

FOURGE_INLINE int64_t scale_tiles_per_row(const fourge_tensor& t) {
  return ceil_div(narrow(blocks_per_row(t)), ScaleTile::kBlocks);
}

FOURGE_INLINE int64_t scale_bytes_per_matrix(const fourge_tensor& t) {
  return ceil_div(t.rows, ScaleTile::kRows) * scale_tiles_per_row(t) * ScaleTile::kBytes;
}

// The scale of a row's block 0; block b is scale_offset(b) further on.
FOURGE_INLINE uint8_t* row_scales(const fourge_tensor& t, int64_t batch, int64_t row) {
  const uint32_t band =
      narrow(batch) * ceil_div(narrow(t.rows), ScaleTile::kRows) + narrow(row) / ScaleTile::kRows;
  const uint32_t band_bytes = narrow(scale_tiles_per_row(t)) * ScaleTile::kBytes;
  return t.scales + uint64_t{band} * band_bytes +
         ScaleTile::row_offset(static_cast<int>(narrow(row) % ScaleTile::kRows));
}

FOURGE_INLINE int64_t scale_offset(int64_t block) {
  return block / ScaleTile::kBlocks * ScaleTile::kBytes + block % ScaleTile::kBlocks;
}

// Element 2i is the low nibble of byte i.
FOURGE_INLINE uint8_t* row_codes(const fourge_tensor& t, int64_t batch, int64_t row) {
  return static_cast<uint8_t*>(t.data) +
         uint64_t{narrow(batch) * narrow(t.rows) + narrow(row)} * (narrow(t.columns) / 2);
}

FOURGE_INLINE int64_t global_scale_index(const fourge_tensor& t, int64_t batch, int64_t row) {
  return t.global_scope == FOURGE_PER_ROW     ? batch * t.rows + row
         : t.global_scope == FOURGE_PER_BATCH ? batch
                                              : 0;
}

FOURGE_INLINE int64_t global_scale_count(const fourge_tensor& t) {
  return global_scale_index(t, t.batches, 0) + (t.global_scope == FOURGE_PER_TENSOR ? 1 : 0);
}

FOURGE_INLINE float global_scale(const fourge_tensor& t, int64_t batch, int64_t row) {
  return t.global_scale == nullptr ? 1 : t.global_scale[global_scale_index(t, batch, row)];
}

FOURGE_INLINE int64_t element_index(const fourge_tensor& t, int64_t batch, int64_t row, int64_t column) {
  return batch * t.batch_stride + row * t.row_stride + column * t.column_stride;
}

// One element of a plain tensor of any type and strides.
FOURGE_INLINE float load_element(const fourge_tensor& t, int64_t batch, int64_t row, int64_t column) {
  const int64_t at = element_index(t, batch, row, column);
  if (t.type == FOURGE_FP32) return static_cast<const float*>(t.data)[at];
  const uint16_t bits = static_cast<const uint16_t*>(t.data)[at];
  return t.type == FOURGE_BF16 ? Bf16{bits}.value() : Fp16{bits}.value();
}

FOURGE_INLINE void store_element(const fourge_tensor& t, int64_t batch, int64_t row, int64_t column,
                                 float value) {
  const int64_t at = element_index(t, batch, row, column);
  if (t.type == FOURGE_FP32) {
    static_cast<float*>(t.data)[at] = value;
  } else {
    static_cast<uint16_t*>(t.data)[at] =
        t.type == FOURGE_BF16 ? Bf16::from(value).bits : Fp16::from(value).bits;
  }
}

// Whether an operation must see a whole row of its result before it can write any of it.
FOURGE_INLINE bool needs_row_scales(const fourge_output& out) {
  const fourge_type type = out.tensor.type;
  return out.global_scale_given == 0 && (type == FOURGE_NVFP4 || type == FOURGE_W4A8 || is_fp8(type));
}

struct RowIndex {
  int64_t batch, row;
};

// The row of `broadcast` that applies to a row of `target`. Rows in all fit 32 bits.
FOURGE_INLINE RowIndex broadcast_row(const fourge_tensor& broadcast, const fourge_tensor& target,
                                     int64_t batch, int64_t row) {
  const auto repeats = static_cast<uint32_t>(target.batches * target.rows) /
                       static_cast<uint32_t>(broadcast.batches * broadcast.rows);
  const uint32_t index = static_cast<uint32_t>(batch * target.rows + row) / repeats;
  return {index / static_cast<uint32_t>(broadcast.rows), index % static_cast<uint32_t>(broadcast.rows)};
}

// Zero for an absent bias. One bias may serve every batch.
FOURGE_INLINE float load_bias(const fourge_tensor& bias, int64_t batch, int64_t column) {
  return bias.type == FOURGE_NONE ? 0 : load_element(bias, bias.batches == 1 ? 0 : batch, 0, column);
}

}  // namespace fourge
