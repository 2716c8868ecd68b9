// The wgmma kernel's compile-time shape, shared memory and parameters.
#pragma once

#include <cuda.h>

#include "cuda/product.hpp"
#include "cuda/scale_window.cuh"
#include "cuda/schedule.hpp"
#include "cuda/sm90/pipeline.cuh"

namespace fourge::gpu::sm90 {

inline constexpr int kRows = 128;
inline constexpr int kConsumerThreads = kConsumerWarps * kWarp;
inline constexpr int kLineBytes = 128;  // a row of the copy engine's widest swizzle

// Where a byte of a swizzled line is: 16-byte chunks are permuted by the line's number.
FOURGE_DEVICE int swizzled(int line, int chunk) { return line * kLineBytes + (chunk ^ (line % 8)) * 16; }

struct alignas(1024) WeightStage {
  uint8_t codes[kRows * kLineBytes];
  uint8_t scales[4 * ScaleTile::kBytes];
};

// Where this block's part of a cluster's tile starts.
struct Origin {
  int batch, row, token;
};

// What the consumers need after a tile's main loop. A producer gathers it, which spares their registers.
template <int Tokens>
struct alignas(16) TileNotes {
  float token_scales[Tokens];
  float row_scales[kRows];
  float biases[kRows];
  Origin origin;
  int parts;  // to collect, or kPublishes
};

inline constexpr int kPublishes = -1;

template <int Index, class WeightFormat, class OperandElement>
struct Config {
  using Format = WeightFormat;
  using Element = OperandElement;

  static constexpr int kTokens = kConfigs[Index].tokens;
  static constexpr int kCluster = kConfigs[Index].cluster;
  // A slice is one line of each token: four wgmma instructions.
  static constexpr int kSlices = kStep * Element::kBytes / kLineBytes;
  static constexpr int kSliceBytes = kTokens * kLineBytes;
  static constexpr int kSlicesPerStage = kTokens == 256 ? 1 : 2;
  static constexpr int kBatch = kConfigs[Index].batch;      // instructions that start together
  static constexpr int kRunning = kConfigs[Index].running;  // batches that may be under way

  // Small tiles leave half an SM free, so that the next kernel can start and prefetch its weights.
  static constexpr int kBlocksPerSm = kTokens <= 32 ? 2 : 1;
  static constexpr int kWeightStages = kTokens <= 32 ? 4 : kTokens == 64 ? 6 : kTokens == 128 ? 4 : 3;
  static constexpr int kTokenStages = kTokens <= 32 ? 96 / kTokens : kTokens == 64 ? 5 : 4;
  static constexpr int kOutputTokens = kTokens == 256 ? 64 : kTokens >= 64 ? 32 : 16;  // stored at a time

  // Registers move between whole warpgroups, so the largest tile brings two idle warps.
  static constexpr bool kMovesRegisters = kTokens == 256;
  static constexpr int kThreads = kConsumerThreads + (kMovesRegisters ? kWarpgroup : 2 * kWarp);

  using Sums = float[kTokens / 2];
  using WeightCursor = Cursor<kWeightStages, 1>;
  using TokenCursor = Cursor<kTokenStages, kCluster>;
  using NoteCursor = Cursor<2, 1>;
  using OutputBuffers = uint8_t[2][kOutputTokens * kLineBytes];

  struct Shared {
    WeightStage weights[kWeightStages];
    uint8_t tokens[kTokenStages][kSlicesPerStage][kSliceBytes];
    OutputBuffers output[kConsumerThreads / kWarpgroup];
    TileNotes<kTokens> notes[2];
    ScaleTable<Format, Element> table;
    Barriers<2, 1> note_barriers;
    Barriers<kWeightStages, 1> weight_barriers;
    Barriers<kTokenStages, kCluster> token_barriers;
  };
};

// Where blocks leave sums for the one that finishes their tile.
struct Exchange {
  float4* sums;
  uint64_t* flags;
  // What a flag holds while its sums are ready. Scratch may hold anything, so this is a random
  // number rather than 1, which saves a launch to clear the flags. The reader resets them.
  uint64_t ready;
};

struct Parameters {
  CUtensorMap x, w, out;
  Product product;
  Schedule schedule;
  Exchange exchange;
  int prefetch_steps;
  bool copies_output;  // the copy engine can store the output
};

template <class Config>
FOURGE_DEVICE Origin origin_of(Tile tile) {
  const int row_tile = tile.row_tile * Config::kCluster + static_cast<int>(blockIdx.x % Config::kCluster);
  return {tile.batch, row_tile * kRows, tile.token_tile * Config::kTokens};
}

template <class Config>
FOURGE_DEVICE WorkQueue own_work(const Parameters& parameters) {
  return {parameters.schedule, static_cast<int>(blockIdx.x / Config::kCluster)};
}

}  // namespace fourge::gpu::sm90
