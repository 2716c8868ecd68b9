// The linear layer: pack the tokens, then sum and store each tile.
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
    if (args.x.type == FOURGE_W4A8 || (is_plain(args.x.type) && args.precision == FOURGE_PRECISION_W4A8)) {
      return body(ByteArithmetic<Set>{});
    }
  }
  return body(FloatArithmetic{});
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
    // Decoding a run costs about as much as multiplying it by three tokens.
    const int64_t cycles =
        (tokens.runs() + 1) * (schedule[0].tokens + 3) * Arithmetic::kCyclesPerRun * (Tile::kRows / kLanes);
    for_each_task(context, {schedule.count(), cycles}, [&](int64_t index) {
      const Tile tile = schedule[index];
      TileSums sums;
      TileProduct<Fp4Decoder, Arithmetic>(args.w, tokens, tile, sums).compute();
      store_tile(args, tile, sums);
    });
  });
}

}  // namespace fourge::cpu::FOURGE_ISA
