// Activations in the workspace, in the form and order in which a product reads them.
#pragma once

#include "cpu/kernels/arithmetic.hpp"
#include "cpu/kernels/pieces.hpp"

namespace fourge::cpu::FOURGE_ISA {

// Tokens lie in groups of Arithmetic::kTokens, the last of a batch being smaller. A group holds run 0
// of each of its tokens, then run 1, so the inner loop reads one stream at fixed offsets.
template <class Arithmetic>
class PackedTokens {
 public:
  using Token = typename Arithmetic::Token;

  static size_t bytes_for(const fourge_tensor& x) {
    return runs_bytes(x) + x.batches * x.rows * sizeof(float);
  }

  PackedTokens(const fourge_tensor& x, void* workspace)
      : rows_(x.rows),
        runs_(x.columns / kRun),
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
    return x.batches * x.rows * (x.columns / kRun) * sizeof(Token);
  }

  static float pack_row(const fourge_linear_args& args, int64_t batch, int64_t row, Int8Block* runs,
                        int64_t stride) {
    const fourge_tensor& x = args.x;
    if (is_plain(x.type)) return encode_int8_row(x, batch, row, runs, stride);
    const Int8Block* given = int8_row(x, batch, row);
    for (int64_t run = 0; run < x.columns / kRun; ++run) runs[run * stride] = given[run];
    return global_scale(x, batch, row);
  }

  static float pack_row(const fourge_linear_args& args, int64_t batch, int64_t row,
                        FloatArithmetic::Token* runs, int64_t stride) {
    const fourge_tensor& x = args.x;
    const bool to_fp4 = args.precision == FOURGE_PRECISION_W4A4 && is_plain(x.type);
    const uint32_t peak = finite_row_peak(x, batch, row);
    const float global = args.w.type == FOURGE_NVFP4 ? token_scale<Nvfp4>(args.input_scale, float_of(peak))
                                                     : token_scale<Mxfp4>(args.input_scale, float_of(peak));
    const float headroom = FloatArithmetic::headroom_for(peak);
    for_each_span(x, batch, row, [&](const Span& span) {
      Piece piece = read_piece(x, span);
      if (to_fp4) piece = decode_fp4(encode_fp4(piece, args.w, global), args.w, global);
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
