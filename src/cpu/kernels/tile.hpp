// One task of a product, dense or by experts: sums a tile of the result and finishes it.
#pragma once

#include "cpu/kernels/schedule.hpp"
#include "cpu/kernels/tokens.hpp"

namespace fourge::cpu::FOURGE_ISA {

// Reads `tokens` in place of args.x.
void compute_tile(const fourge_linear_args& args, const PackedTokens& tokens, const Tile& tile);

// A rough guess, for a tile of `count` tokens.
int64_t tile_cycles(const fourge_linear_args& args, const PackedTokens& tokens, int64_t count);

}  // namespace fourge::cpu::FOURGE_ISA
