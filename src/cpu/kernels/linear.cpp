// The linear layer: pack the tokens, then sum and finish each tile.
#include "cpu/kernels/element_decoder.hpp"
#include "cpu/kernels/epilogue.hpp"
#include "cpu/kernels/operations.hpp"
#include "cpu/kernels/product.hpp"
#include "cpu/threads.hpp"

namespace fourge::cpu::FOURGE_ISA {
namespace {

// Calls body(arithmetic). Without a byte product, w4a8 is fastest on the exact path.
template <class Set = Simd, class Body>
auto with_arithmetic(const fourge_linear_args& args, const Body& body) {
  if constexpr (Set::kHasByteDot) {
    const bool byte_tokens =
        args.x.type == FOURGE_W4A8 || (is_plain(args.x.type) && args.precision == FOURGE_PRECISION_W4A8);
    if (byte_tokens && is_fp4(args.w.type)) return body(ByteArithmetic<Set>{});
  }
  return body(FloatArithmetic{});
}

template <class Arithmetic>
[[gnu::noinline]] void sum_tile(const fourge_tensor& w, const PackedTokens<Arithmetic>& tokens,
                                const Tile& tile, TileValues& sums) {
  if constexpr (std::is_same_v<Arithmetic, FloatArithmetic>) {
    if (!is_fp4(w.type)) return TileProduct<ElementDecoder, Arithmetic>(w, tokens, tile, sums).compute();
  }
  TileProduct<Fp4Decoder, Arithmetic>(w, tokens, tile, sums).compute();
}

template <class Arithmetic>
void compute_tile(const fourge_linear_args& args, const PackedTokens<Arithmetic>& tokens, const Tile& tile) {
  std::array<TileValues, 2> sums;
  if (args.gate.enabled == 0) {
    sum_tile(args.w, tokens, tile, sums[0]);
    return finish_tile(args, tile, sums[0]);
  }
  const GatedTiles tiles(args.gate, args.w.rows, tile);
  for (int half = 0; half < 2; ++half) sum_tile(args.w, tokens, tiles[half], sums[half]);
  finish_gated_tile(args, tile, tiles, sums);
}

}  // namespace

size_t linear_workspace_bytes(const fourge_linear_args& args) {
  return with_arithmetic(
      args, [&]<class Arithmetic>(Arithmetic) { return PackedTokens<Arithmetic>::bytes_for(args.x); });
}

void linear(const fourge_context& context, const fourge_linear_args& args) {
  with_arithmetic(args, [&]<class Arithmetic>(Arithmetic) {
    const PackedTokens<Arithmetic> tokens(args.x, context.workspace);
    for_each_row(context, args.x, [&](int64_t batch, int64_t row) { tokens.pack(args, batch, row); });

    const DenseSchedule schedule(args.out.tensor, Arithmetic::kTokens);
    const int vectors = (args.gate.enabled != 0 ? 2 : 1) * Tile::kRows / kLanes;
    // Decoding a run costs about as much as multiplying it by three tokens.
    const int64_t cycles =
        (tokens.runs() + 1) * (schedule[0].tokens + 3) * Arithmetic::kCyclesPerRun * vectors;
    for_each_task(context, {schedule.count(), cycles},
                  [&](int64_t index) { compute_tile(args, tokens, schedule[index]); });
  });
}

}  // namespace fourge::cpu::FOURGE_ISA
