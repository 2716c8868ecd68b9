// Turns a tile's sums into results. Both functions use the sums as scratch.
#pragma once

#include "cpu/kernels/schedule.hpp"

namespace fourge::cpu::FOURGE_ISA {

void finish_tile(const fourge_linear_args& args, const Tile& tile, TileValues& sums);
void finish_gated_tile(const fourge_linear_args& args, const Tile& result, const GatedTiles& tiles,
                       std::array<TileValues, 2>& sums);

}  // namespace fourge::cpu::FOURGE_ISA
