// Activations in the workspace, in the form and order in which a product reads them.
#pragma once

#include "cpu/kernels/arithmetic.hpp"
#include "cpu/kernels/row_buffer.hpp"

namespace fourge::cpu::FOURGE_ISA {

// Tokens lie in groups of Arithmetic::kTokens, the last of a batch being smaller. A group holds run 0
// of each of its tokens, then run 1, so the inner loop reads one stream at fixed offsets. A last,
// partial run ends in zeros.
template <class Arithmetic>
class PackedTokens {
 public:
  using Token = typename Arithmetic::Token;

  static size_t bytes_for(const fourge_tensor& x) {
    return runs_bytes(x) + x.batches * x.rows * sizeof(float);
  }

  PackedTokens(const fourge_tensor& x, void* workspace)
      : rows_(x.rows),
        runs_(ceil_div(x.columns, kRun)),
        data_(static_cast<Token*>(workspace)),
        factors_(reinterpret_cast<float*>(static_cast<uint8_t*>(workspace) + runs_bytes(x))) {}

  [[nodiscard]] int64_t runs() const { return runs_; }

  // Too few to repay storing expanded weights. They form a single group.
  [[nodiscard]] bool few() const { return rows_ <= Arithmetic::kUnbufferedTokens; }

  // `first` is a multiple of kTokens.
  [[nodiscard]] Token* group(int64_t batch, int64_t first) const {
    return data_ + (batch * rows_ + first) * runs_;
  }

  // What each token's sums must still be multiplied by, from `first` on.
  [[nodiscard]] float* factors(int64_t batch, int64_t first) const {
    return factors_ + batch * rows_ + first;
  }

  void pack(const fourge_linear_args& args, int64_t batch, int64_t row) const {
    const int64_t group_size = few() ? rows_ : Arithmetic::kTokens;
    const int64_t first = row - row % group_size;
    const int64_t stride = smaller(rows_ - first, group_size);
    *factors(batch, row) = pack_row(args, batch, row, group(batch, first) + (row - first), stride);
  }

 private:
  static size_t runs_bytes(const fourge_tensor& x) {
    return x.batches * x.rows * ceil_div(x.columns, kRun) * sizeof(Token);
  }

  // Makes the pieces of x times `smooth`.
  static auto reader(const fourge_linear_args& args) {
    return [&args](const Span& span, Piece& piece) {
      read_piece(args.x, span, piece);
      if (args.smooth.type == FOURGE_NONE) return;
      Piece smooth;
      read_piece(args.smooth, {0, 0, span.column, span.count}, smooth);
      for (int i = 0; i < kPiece; ++i) piece[i] *= smooth[i];
    };
  }

  static float pack_row(const fourge_linear_args& args, int64_t batch, int64_t row, Int8Block* runs,
                        int64_t stride) {
    const fourge_tensor& x = args.x;
    if (x.type == FOURGE_W4A8) {
      const Int8Block* given = int8_row(x, batch, row);
      for (int64_t run = 0; run < x.columns / kRun; ++run) runs[run * stride] = given[run];
      return global_scale(x, batch, row);
    }
    RowBuffer buffer(x, batch, row);
    const float global = Int8Block::global_scale_for(buffer.fill(reader(args), peak_for(FOURGE_W4A8)));
    buffer.revisit(reader(args), [&](const Span& span, Piece& piece) {
      encode_int8(piece, span.count, global, runs + span.column / kRun * stride, stride);
    });
    return global;
  }

  static float pack_row(const fourge_linear_args& args, int64_t batch, int64_t row,
                        FloatArithmetic::Token* runs, int64_t stride) {
    const fourge_tensor& x = args.x;
    const bool to_fp4 = args.precision == FOURGE_PRECISION_W4A4 && is_plain(x.type) && is_fp4(args.w.type);
    RowBuffer buffer(x, batch, row);
    const uint32_t peak = buffer.fill(reader(args), Peak(Peak::kOfFinite));
    const float global = args.w.type == FOURGE_NVFP4 ? token_scale<Nvfp4>(args.input_scale, float_of(peak))
                                                     : token_scale<Mxfp4>(args.input_scale, float_of(peak));
    const float headroom = FloatArithmetic::headroom_for(peak);
    buffer.revisit(reader(args), [&](const Span& span, Piece& piece) {
      if (to_fp4) {
        EncodedPiece encoded;
        encode_piece(piece.data(), args.w, RunGlobals(global), encoded);
        decode_fp4(encoded, args.w.type, global, piece);
      }
      for (int at = 0; at < span.count; at += kRun) {
        FloatArithmetic::Token& run = runs[(span.column + at) / kRun * stride];
        for (int i = 0; i < kRun; i += kLanes) store(&run[i], load<Floats>(&piece[at + i]) * (1 / headroom));
      }
    });
    return headroom;
  }

  int64_t rows_;
  int64_t runs_;
  Token* data_;
  float* factors_;
};

}  // namespace fourge::cpu::FOURGE_ISA
