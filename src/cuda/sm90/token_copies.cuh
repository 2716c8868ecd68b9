// How adjacent tokens reach their stages.
#pragma once

#include "cuda/sm90/config.cuh"

namespace fourge::gpu::sm90 {

// Loads as many boxes as `tokens` need. Each block of a cluster loads one into all of them.
template <class Config>
FOURGE_DEVICE void load_slices(const CUtensorMap& map, typename Config::Shared& shared,
                               typename Config::TokenCursor& cursor, Origin at, int tokens, int first_step,
                               int end_step) {
  constexpr int kBox = Config::kBoxTokens;
#pragma unroll 1
  for (int slice = first_step * Config::kSlices; slice < end_step * Config::kSlices; cursor.advance()) {
    cursor.wait_until_empty();
    uint64_t* barrier = cursor.expect(round_up(tokens, kBox) * kLineBytes * Config::kSlicesPerStage);
#pragma unroll
    for (int i = 0; i < Config::kSlicesPerStage; ++i, ++slice) {
#pragma unroll
      for (int box = 0; box < Config::kTokens / kBox; box += Config::kCluster) {
        const int first = (box + blockIdx.x % Config::kCluster) * kBox;
        if (Config::kGrouped && first >= tokens) break;
        uint8_t* target = shared.tokens[cursor.stage()][i] + first * kLineBytes;
        const int32_t from[3] = {slice * kLineBytes, at.token + first, at.batch};
        if constexpr (Config::kCluster == 1) {
          ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, target, &map, from, barrier);
        } else {
          ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, target, &map, from, barrier,
                                    uint16_t{(1 << Config::kCluster) - 1});
        }
      }
    }
  }
}

}  // namespace fourge::gpu::sm90
