#include "cpu/kernels/tokens.hpp"

#include "cpu/kernels/row_buffer.hpp"
#include "format/activation.hpp"

namespace fourge::cpu::FOURGE_ISA {
namespace {

// Without a byte product, w4a8 is fastest on the exact path.
bool takes_bytes(const fourge_linear_args& args) {
  return Simd::kHasByteDot && is_fp4(args.w.type) &&
         (args.x.type == FOURGE_W4A8 || (is_plain(args.x.type) && args.precision == FOURGE_PRECISION_W4A8));
}

bool takes_fp4(const fourge_linear_args& args) {
  return args.precision == FOURGE_PRECISION_W4A4 && is_plain(args.x.type) && is_fp4(args.w.type);
}

size_t runs_bytes(const fourge_linear_args& args) {
  const size_t run_bytes = takes_bytes(args) ? sizeof(Int8Block) : sizeof(FloatArithmetic::Token);
  return args.x.batches * args.x.rows * ceil_div(args.x.columns, kRun) * run_bytes;
}

void read_token(const TokenSource& source, const Span& span, Piece& piece) {
  read_piece(source.x, span, piece);
  with_activation(source.activation, [&](auto activation) {
    for (float& value : piece) value = activation(value);
  });
  if (source.multiplier != nullptr) {
    const auto [batch, row] = source.multiplier_row;
    Piece multiplier;
    read_piece(*source.multiplier, {batch, row, span.column, span.count}, multiplier);
    for (int i = 0; i < kPiece; ++i) piece[i] *= multiplier[i];
  }
  if (const float factor = source.factor; factor != 1) {
    for (int i = 0; i < span.count; ++i) piece[i] *= factor;
  }
  round_piece(source.rounding, piece.data());
}

// Both return the token's factor.
float pack_bytes(const TokenSource& source, Int8Block* runs, int64_t stride) {
  const fourge_tensor& x = source.x;
  const auto [batch, row] = source.row;
  if (x.type == FOURGE_W4A8) {
    const Int8Block* given = int8_row(x, batch, row);
    for (int64_t run = 0; run < x.columns / kRun; ++run) runs[run * stride] = given[run];
    return global_scale(x, batch, row) * source.factor;
  }
  const auto read = [&](const Span& span, Piece& piece) { read_token(source, span, piece); };
  RowBuffer buffer(x, batch, row);
  const float global = Int8Block::global_scale_for(buffer.fill(read, peak_for(FOURGE_W4A8)));
  buffer.revisit(read, [&](const Span& span, Piece& piece) {
    encode_int8(piece, span.count, global, runs + span.column / kRun * stride, stride);
  });
  return global;
}

void round_to_fp4(const fourge_tensor& format, const float* input_scale, float peak, Piece& piece) {
  const float global = format.type == FOURGE_NVFP4 ? token_scale<Nvfp4>(input_scale, peak)
                                                   : token_scale<Mxfp4>(input_scale, peak);
  EncodedPiece encoded;
  encode_pieces(piece.data(), 1, format, RunGlobals(global), &encoded);
  decode_fp4(encoded, format.type, global, piece);
}

float pack_floats(const TokenSource& source, const fourge_tensor* fp4_format, FloatArithmetic::Token* runs,
                  int64_t stride) {
  const auto read = [&](const Span& span, Piece& piece) { read_token(source, span, piece); };
  RowBuffer buffer(source.x, source.row.batch, source.row.row);
  const uint32_t peak = buffer.fill(read, Peak(Peak::kOfFinite));
  const float headroom = FloatArithmetic::headroom_for(peak);
  buffer.revisit(read, [&](const Span& span, Piece& piece) {
    if (fp4_format != nullptr) round_to_fp4(*fp4_format, source.input_scale, float_of(peak), piece);
    for (int at = 0; at < span.count; at += kRun) {
      FloatArithmetic::Token& run = runs[(span.column + at) / kRun * stride];
      for (int i = 0; i < kRun; i += kLanes) store(&run[i], load<Floats>(&piece[at + i]) * (1 / headroom));
    }
  });
  return headroom;
}

}  // namespace

PackedTokens::PackedTokens(const fourge_linear_args& args, int64_t usual_count, void* workspace)
    : fp4_format_(takes_fp4(args) ? &args.w : nullptr),
      batch_rows_(args.x.batches == 1 ? 0 : args.x.rows),
      runs_(ceil_div(args.x.columns, kRun)),
      data_(workspace),
      factors_(reinterpret_cast<float*>(static_cast<uint8_t*>(workspace) + runs_bytes(args))),
      are_bytes_(takes_bytes(args)) {
  with_arithmetic(are_bytes_, [&]<class Arithmetic>(Arithmetic) {
    few_ = usual_count <= Arithmetic::kUnbufferedTokens;
    group_size_ = few_ ? Arithmetic::kUnbufferedTokens : Arithmetic::kTokens;
  });
}

size_t PackedTokens::bytes_for(const fourge_linear_args& args) {
  return runs_bytes(args) + args.x.batches * args.x.rows * sizeof(float);
}

void PackedTokens::pack(const TokenSource& source, RowIndex to, TokenRange range) const {
  const int64_t in_group = (to.row - range.first) % group_size_;
  const int64_t first = to.row - in_group;
  const auto stride = smaller<int64_t>(range.first + range.count - first, group_size_);
  *factors(to.batch, to.row) =
      are_bytes_ ? pack_bytes(source, group<Int8Block>(to.batch, first) + in_group, stride)
                 : pack_floats(source, fp4_format_, group<FloatArithmetic::Token>(to.batch, first) + in_group,
                               stride);
}

}  // namespace fourge::cpu::FOURGE_ISA
