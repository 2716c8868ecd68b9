// How a tile's weight rows lie in shared memory, and which of them a consumer lane takes.
#pragma once

#include "cuda/configs.hpp"
#include "cuda/primitives.cuh"
#include "cuda/product.hpp"
#include "format/gate.hpp"

namespace fourge::gpu::sm90 {

inline constexpr int kRows = 128;
inline constexpr int kHalfRows = kRows / 2;
inline constexpr int kWarpgroup = 128;
inline constexpr int kConsumerThreads = kConsumerWarps * kWarp;
inline constexpr int kLineBytes = 128;  // a row of the copy engine's widest swizzle

// A slice is one line of each token, or four instructions. A warpgroup starts a round at a time.
inline constexpr int kSlicesPerRound = 2;

// Where a line's 16-byte chunk is: chunks are permuted by the line's number.
FOURGE_DEVICE int swizzled(int line, int chunk) { return line * kLineBytes + (chunk ^ (line % 8)) * 16; }

// A gate's two halves are far apart, so a tile takes 64 rows from each.
FOURGE_INLINE bool has_halves(const Product& product) {
  return product.gate.enabled != 0 && product.gate.interleave == 0;
}

// The weight row in row `local` of the tile that starts at `first`.
FOURGE_DEVICE int weight_row(const Product& product, int first, int local) {
  if (!has_halves(product)) return first + local;
  return first / 2 + local % kHalfRows + local / kHalfRows * (static_cast<int>(product.w.rows) / 2);
}

// A quad's rows of the tile, `which` being 0 or 1. With a gate they are a column's gate and up.
FOURGE_DEVICE int tile_row(const Product& product, int quad, int which) {
  const int warp = threadIdx.x / kWarp;
  if (product.gate.enabled == 0) return warp * 16 + quad + 8 * which;
  const GateRows rows = gate_rows(product.gate, kRows, warp * 8 + quad);
  return static_cast<int>(which == 0 ? rows.gate : rows.up);
}

FOURGE_DEVICE int own_row(const Product& product, int which) {
  return tile_row(product, quad_index(), which);
}

// What the producer leaves with a stage of weights.
struct alignas(4) StageLabel {
  uint8_t band_rows[2];  // where each half of the tile starts within its 128 rows of scales
  uint16_t tokens;       // of a grouped tile; 0 tells the consumers to stop
};

}  // namespace fourge::gpu::sm90
