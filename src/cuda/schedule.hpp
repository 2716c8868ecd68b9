// Which tiles, and which part of their K, each worker of a persistent kernel takes. A worker is a
// cluster of blocks.
//
// Workers first take whole tiles, in waves. The tiles left over from the last full wave may then be
// shared: their steps are laid end to end and cut into equal ranges, one for each sharer. Whoever
// has a tile's last step collects the other parts, which belong to workers before it, in a fixed
// order. A worker publishes its part before it waits for any, so no wait depends on another.
#pragma once

#include "format/scalar.hpp"

namespace fourge::gpu {

struct Tile {
  int batch, row_tile, token_tile;
};

struct Work {
  Tile tile;
  int first_step, end_step;
  bool finishes;  // false: publishes its sums for a later worker
  int parts;      // how many of the workers just before this one published sums for this tile
};

struct Schedule {
  int row_tiles, token_tiles, steps;
  int band;  // row tiles that sweep the tokens together, so that their weights stay in L2
  int workers;
  int whole_tiles;
  int sharers;
  int shared_steps;  // of all the shared tiles

  [[nodiscard]] FOURGE_INLINE Tile tile_at(uint32_t index) const {
    const uint32_t per_batch = row_tiles * token_tiles;
    const uint32_t per_band = band * token_tiles;
    const uint32_t in_batch = index % per_batch;
    const uint32_t first_row = in_batch / per_band * band;
    const auto height = smaller<uint32_t>(band, row_tiles - first_row);
    const uint32_t in_band = in_batch % per_band;
    return {static_cast<int>(index / per_batch), static_cast<int>(first_row + in_band % height),
            static_cast<int>(in_band / height)};
  }

  [[nodiscard]] FOURGE_INLINE int range_start(int sharer) const {
    return sharer * (shared_steps / sharers) + smaller(sharer, shared_steps % sharers);
  }
};

class WorkQueue {
 public:
  FOURGE_INLINE WorkQueue(const Schedule& schedule, int worker)
      : schedule_(schedule), worker_(worker), next_tile_(worker) {
    if (worker < schedule.sharers)
      start_ = schedule.range_start(worker), end_ = schedule.range_start(worker + 1);
  }

  FOURGE_INLINE bool next(Work& work) {
    const int steps = schedule_.steps;
    int index = next_tile_;
    if (next_tile_ < schedule_.whole_tiles) {
      next_tile_ += schedule_.workers;
      work = {{}, 0, steps, true, 0};
    } else if (start_ < end_) {
      // A range touches at most two tiles. The later one goes first, since another worker needs it.
      const int shared_tile = (end_ - 1) / steps;
      const int tile_start = shared_tile * steps;
      const int first = larger(start_, tile_start);
      work = {{}, first - tile_start, end_ - tile_start, end_ - tile_start == steps, 0};
      while (work.finishes && schedule_.range_start(worker_ - work.parts) > tile_start) ++work.parts;
      index = schedule_.whole_tiles + shared_tile;
      end_ = first;
    } else {
      return false;
    }
    work.tile = schedule_.tile_at(index);
    return true;
  }

 private:
  const Schedule& schedule_;
  int worker_;
  int next_tile_;
  int start_ = 0;
  int end_ = 0;
};

}  // namespace fourge::gpu
