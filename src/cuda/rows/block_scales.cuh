// A run's block scale, in the tiled layout.
#pragma once

#include "cuda/rows/run.cuh"

namespace fourge::gpu {

FOURGE_DEVICE uint8_t* scale_address(const fourge_tensor& t, Place at) {
  return row_scales(t, static_cast<uint32_t>(at.batch), static_cast<uint32_t>(at.row)) +
         scale_offset(static_cast<uint32_t>(block_at(t, at.column)));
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
FOURGE_DEVICE void store_block_scale(const fourge_tensor& t, Place at, uint8_t scale) {
  if ((at.column & (t.block - 1)) != 0) return;
  uint8_t* address = scale_address(t, at);
  *address = scale;
  const int own = block_at(t, at.column) & (ScaleTile::kBlocks - 1);
  const int last = columns_from(t, at) == t.block ? ScaleTile::kBlocks - 1 : own;
  const int used = static_cast<int>(t.rows) - (at.row & -ScaleTile::kRows);
  if (last == own && used >= ScaleTile::kRows) return;
  const int row = at.row & (ScaleTile::kRows - 1);
#pragma unroll 1
  for (int block = own; block <= last; ++block) {
    if (block != own) address[block - own] = 0;
    if (used < ScaleTile::kRows)
      zero_padding_rows(address - own - ScaleTile::row_offset(row), used, row * ScaleTile::kBlocks + block);
  }
}

}  // namespace fourge::gpu
