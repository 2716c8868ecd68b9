// A run's block scale, in the tiled layout.
#pragma once

#include "cuda/rows/run.cuh"

namespace fourge::gpu {

// The log2 of a type's block, which is a constant where the type is.
FOURGE_DEVICE int block_shift(fourge_type type, const fourge_tensor& t) {
  return type == FOURGE_NVFP4 || t.block == 16 ? 4 : 5;
}

// What row_scales() and scale_offset() give, in a quarter of their 64-bit instructions.
FOURGE_DEVICE uint8_t* scale_address(const fourge_tensor& t, Place at, int shift) {
  const uint32_t row = at.row;
  const uint32_t block = static_cast<uint32_t>(at.column) >> shift;
  const uint32_t across = ceil_div(static_cast<uint32_t>(t.columns) >> shift, ScaleTile::kBlocks);
  const uint32_t band =
      at.batch * ceil_div(static_cast<uint32_t>(t.rows), ScaleTile::kRows) + row / ScaleTile::kRows;
  const uint32_t in_band = block / ScaleTile::kBlocks * ScaleTile::kBytes + block % ScaleTile::kBlocks +
                           ScaleTile::row_offset(static_cast<int>(row % ScaleTile::kRows));
  return t.scales + uint64_t{band} * (across * ScaleTile::kBytes) + in_band;
}

// A tile is 32 lines of 16 bytes, and line l holds the scales of rows l, l + 32, l + 64 and l + 96.
// Each of the `used` rows' four blocks takes a `share` of the lines, so that one row is done soon too.
FOURGE_DEVICE void zero_padding_rows(uint8_t* tile, int used, int share) {
  constexpr int kLines = 32;
  constexpr int kLineBytes = ScaleTile::kBytes / kLines;
#pragma unroll 1
  for (int line = share; line < kLines; line += used * ScaleTile::kBlocks) {
    uint8_t* bytes = tile + line * kLineBytes;
    if (line >= used && is_aligned(bytes, kLineBytes)) {
      *reinterpret_cast<uint4*>(bytes) = {};
      continue;
    }
#pragma unroll 1
    for (int i = (used - line + kLines - 1) / kLines * ScaleTile::kBlocks; i < kLineBytes; ++i) bytes[i] = 0;
  }
}

// For a place inside the tensor. Once every run has been here, the tiles' padding is zero too: a
// row's last block stands in for the blocks after it, and the last rows for the rows after them.
FOURGE_DEVICE void store_block_scale(const fourge_tensor& t, Place at, int shift, uint8_t scale) {
  if (shift != 4 && (at.column & kRun) != 0) return;
  uint8_t* address = scale_address(t, at, shift);
  *address = scale;
  const int used = static_cast<int>(t.rows) - (at.row & -ScaleTile::kRows);
  const int whole_tiles = static_cast<int>(t.columns) & -(ScaleTile::kBlocks << shift);
  if (used >= ScaleTile::kRows && at.column < whole_tiles) return;
  const int own = at.column >> shift & (ScaleTile::kBlocks - 1);
  const int last = columns_from(t, at) == 1 << shift ? ScaleTile::kBlocks - 1 : own;
  const int row = at.row & (ScaleTile::kRows - 1);
#pragma unroll 1
  for (int block = own; block <= last; ++block) {
    if (block != own) address[block - own] = 0;
    if (used < ScaleTile::kRows)
      zero_padding_rows(address - own - ScaleTile::row_offset(row), used, row * ScaleTile::kBlocks + block);
  }
}

}  // namespace fourge::gpu
