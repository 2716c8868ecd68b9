// Layer and RMS norms. One thread takes a row from memory to its output format.
#include "cpu/kernels/operations.hpp"
#include "cpu/kernels/row_buffer.hpp"
#include "cpu/threads.hpp"

namespace fourge::cpu::FOURGE_ISA {
namespace {

// Sums each piece in fp32 and the pieces in fp64, so that a row's width costs no accuracy.
class Total {
 public:
  template <class Term>
  FOURGE_INLINE void add(const Piece& piece, const Term& term) {
    std::array<Floats, 2> sums{};
#pragma GCC unroll 16
    for (int i = 0; i < kRun; ++i) sums[i % 2] += term(load<Floats>(piece.data() + ptrdiff_t{kLanes} * i));
    const Floats sum = sums[0] + sums[1];
    for (int lane = 0; lane < kLanes; ++lane) lanes_[lane] += sum[lane];
  }

  [[nodiscard]] FOURGE_INLINE double mean(int64_t count) const {
    double sum = 0;
    for (const double lane : lanes_) sum += lane;
    return sum / static_cast<double>(count);
  }

 private:
  std::array<double, kLanes> lanes_{};
};

// The row of an optional, broadcast tensor that applies to one row of x.
class Operand {
 public:
  FOURGE_INLINE Operand(const fourge_tensor& t, const fourge_tensor& x, int64_t batch, int64_t row)
      : tensor_(t), index_(present() ? broadcast_row(t, x, batch, row) : RowIndex{}) {}

  [[nodiscard]] FOURGE_INLINE bool present() const { return tensor_.type != FOURGE_NONE; }

  FOURGE_INLINE void read(const Span& span, Piece& piece) const {
    read_piece(tensor_, {index_.batch, index_.row, span.column, span.count}, piece);
  }

  // Sets each value of the piece to combine(value, operand's value), if there is an operand.
  template <class Combine>
  FOURGE_INLINE void apply(const Span& span, Piece& piece, const Combine& combine) const {
    if (!present()) return;
    Piece own;
    read(span, own);
    for (int i = 0; i < kPiece; ++i) piece[i] = combine(piece[i], own[i]);
  }

 private:
  const fourge_tensor& tensor_;
  RowIndex index_;
};

constexpr auto kAdd = [](float a, float b) { return a + b; };
constexpr auto kMultiply = [](float a, float b) { return a * b; };

// A scale or a shift, plus its table. Either may be absent.
struct Modulation {
  Operand values, table;

  template <class Combine>
  FOURGE_INLINE void apply(const Span& span, Piece& piece, const Combine& combine) const {
    if (!values.present() || !table.present()) {
      return (values.present() ? values : table).apply(span, piece, combine);
    }
    Piece sum;
    values.read(span, sum);
    table.apply(span, sum, kAdd);
    for (int i = 0; i < kPiece; ++i) piece[i] = combine(piece[i], sum[i]);
  }
};

class RowNorm {
 public:
  RowNorm(const fourge_norm_args& args, int64_t batch, int64_t row)
      : buffer_(args.x, batch, row),
        args_(args),
        residual_(args.residual, args.x, batch, row),
        weight_(args.weight, args.x, batch, row),
        bias_(args.bias, args.x, batch, row),
        smooth_(args.smooth, args.x, batch, row),
        scale_{{args.scale, args.x, batch, row}, {args.scale_table, args.x, batch, row}},
        shift_{{args.shift, args.x, batch, row}, {args.shift_table, args.x, batch, row}} {}

  void run() {
    read_and_measure();
    const fourge_output& out = args_.out;
    if (is_plain(out.tensor.type)) {
      return buffer_.for_each_slot([&](const Span& span, Piece& piece) {
        normalize(span, piece);
        write_span(piece.data(), out.tensor, span);
      });
    }
    const auto make = [&](const Span& span, Piece& piece) {
      normalize(span, piece);
      round_piece(out.rounding, piece.data());
    };
    buffer_.quantize(make, out.tensor, needs_row_scales(out));
  }

 private:
  void read_input(const Span& span, Piece& piece) const {
    read_piece(args_.x, span, piece);
    if (!residual_.present()) return;
    residual_.apply(span, piece, kAdd);
    round_piece(args_.x.type, piece.data());
  }

  // The sum may have replaced x or the residual.
  void read_input_again(const Span& span, Piece& piece) const {
    if (args_.sum.type == FOURGE_NONE) return read_input(span, piece);
    read_piece(args_.sum, span, piece);
  }

  void read_and_measure() {
    const bool centred = args_.kind == FOURGE_LAYER_NORM;
    Total total;
    buffer_.for_each_slot([&](const Span& span, Piece& piece) {
      read_input(span, piece);
      if (args_.sum.type != FOURGE_NONE) write_span(piece.data(), args_.sum, span);
      total.add(piece, [&](Floats value) { return centred ? value : value * value; });
    });
    const double mean = total.mean(args_.x.columns);
    const double variance = centred ? variance_near(static_cast<float>(mean)) : mean;
    factor_ = static_cast<float>(1 / __builtin_sqrt(variance + args_.eps));
  }

  // Differences from a rounded mean lose nothing however large it is, and their own mean corrects it.
  double variance_near(float centre) {
    Total differences;
    Total squares;
    const auto read = [&](const Span& span, Piece& piece) { read_input_again(span, piece); };
    buffer_.revisit(read, [&](const Span& span, Piece& piece) {
      piece.fill_from(span.count, centre);
      differences.add(piece, [&](Floats value) { return value - centre; });
      squares.add(piece, [&](Floats value) { return (value - centre) * (value - centre); });
    });
    const double correction = differences.mean(args_.x.columns);
    centre_ = centre;
    correction_ = static_cast<float>(correction);
    return larger(squares.mean(args_.x.columns) - correction * correction, 0.0);
  }

  // Turns a slot's inputs into results, before their rounding.
  void normalize(const Span& span, Piece& piece) const {
    if (!RowBuffer::keeps(span)) read_input_again(span, piece);
    prefetch_next_row(args_.x, span);
    if (residual_.present()) prefetch_next_row(args_.residual, span);
    const float centre = centre_;
    const float correction = correction_;
    const float factor = factor_;
    for (float& value : piece) value = (value - centre - correction) * factor;
    weight_.apply(span, piece, kMultiply);
    bias_.apply(span, piece, kAdd);
    scale_.apply(span, piece, [](float value, float scale) { return value * (1 + scale); });
    shift_.apply(span, piece, kAdd);
    smooth_.apply(span, piece, kMultiply);
    piece.fill_from(span.count, 0);
  }

  RowBuffer buffer_;
  const fourge_norm_args& args_;
  Operand residual_, weight_, bias_, smooth_;
  Modulation scale_, shift_;
  float centre_ = 0;
  float correction_ = 0;
  float factor_ = 0;
};

}  // namespace

void norm(const fourge_context& context, const fourge_norm_args& args) {
  for_each_row(context, args.x, [&](int64_t batch, int64_t row) { RowNorm(args, batch, row).run(); });
}

}  // namespace fourge::cpu::FOURGE_ISA
