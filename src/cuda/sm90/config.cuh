// The wgmma kernel's compile-time shape, shared memory and parameters.
#pragma once

#include <cuda.h>

#include "cuda/schedule.hpp"
#include "cuda/sm90/decoders.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fourge::gpu::sm90 {

// Where this block's part of a cluster's tile starts.
struct Origin {
  int batch, row, token;
};

// What the consumers need after a tile's main loop. A producer gathers it, which spares their registers.
template <int Tokens, bool Grouped>
struct alignas(16) TileNotes {
  float token_scales[Tokens];
  float row_scales[kRows];
  float biases[kRows];
  int output_rows[Grouped ? Tokens : 1];
  Origin origin;
  int end;    // of its tokens
  int parts;  // to collect, or kPublishes
};

inline constexpr int kSharedBytes = 227 * 1024;
inline constexpr int kPublishes = -1;

template <class Choice, class Format, class OperandElement>
struct Config {
  using Element = OperandElement;
  static constexpr bool kGrouped = Choice::kValue.family == Family::kGrouped;
  using Decoder = sm90::Decoder<Format, Element, Element::kBytes == 1 ? Share::kQuarter : kGrouped ? Share::kWords : Share::kBytes>;

  static constexpr bool kDense = std::is_same_v<Format, Dense>;
  static constexpr int kTokens = Choice::kValue.tokens;
  static constexpr int kCluster = kGrouped ? kAnyCluster : Choice::kValue.cluster;
  static constexpr int kSlices = Decoder::kRounds * kSlicesPerRound;  // in a step
  static constexpr int kSlicesPerStage = kTokens == 256 ? 1 : kSlicesPerRound;
  static constexpr int kOutputTokens = kTokens == 256 && !kGrouped ? 64 : kTokens >= 64 ? 32 : 16;  // stored at a time

  static constexpr int kTokenStages = kTokens == 256 ? 4 : kTokens == 128 ? 3 : kTokens == 64 ? 5 : 8;

  // Registers move between whole warpgroups, so the largest tile brings two idle warps.
  static constexpr bool kMovesRegisters = kTokens == 256;
  static constexpr int kThreads = kConsumerThreads + (kMovesRegisters || kGrouped ? kWarpgroup : 2 * kWarp);

  static constexpr int kNoteStages = kGrouped ? 2 : 1;
  using Notes = TileNotes<kTokens, kGrouped>;
  using Sums = float[kTokens / 2];
  using TokenStage = uint8_t[kSlicesPerStage][kTokens * kLineBytes];
  using OutputBuffers = uint8_t[2][kOutputTokens * kLineBytes];

  // Weights get the shared memory that is left.
  static constexpr int kWeightStages =
      (kSharedBytes - kTokenStages * sizeof(TokenStage) - 2 * sizeof(OutputBuffers) -
       kNoteStages * sizeof(Notes) - sizeof(typename Decoder::Table) - 384) /
      sizeof(typename Decoder::Stage);

  using WeightCursor = Cursor<kWeightStages, 1>;
  using TokenCursor = Cursor<kTokenStages, kCluster>;
  using NoteCursor = Cursor<kNoteStages, 1>;

  struct Shared {
    typename Decoder::Stage weights[kWeightStages];
    TokenStage tokens[kTokenStages];
    OutputBuffers output[kConsumerThreads / kWarpgroup];
    Notes notes[kNoteStages];
    typename Decoder::Table table;
    BandRows band_rows[kWeightStages];
    Barriers<kNoteStages, 1> note_barriers;
    Barriers<kWeightStages, 1> weight_barriers;
    Barriers<kTokenStages, kCluster> token_barriers;

    // By one thread.
    FOURGE_DEVICE void initialize_barriers(int token_fillers = 1) {
      weight_barriers.initialize();
      token_barriers.initialize(token_fillers);
      note_barriers.initialize();
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
  };

  static FOURGE_DEVICE void become_producer() {
    if constexpr (kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
  }

  static FOURGE_DEVICE void become_consumer() {
    if constexpr (kMovesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
  }
};

// Where blocks leave sums for the one that finishes their tile.
struct Exchange {
  float4* sums;
  Flags flags;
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
