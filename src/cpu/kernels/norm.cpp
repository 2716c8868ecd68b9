// Layer and RMS norms. One thread takes a row from memory to its output format.
#include "cpu/kernels/operand.hpp"
#include "cpu/kernels/operations.hpp"
#include "cpu/kernels/row_buffer.hpp"
#include "cpu/threads.hpp"

namespace fourge::cpu::FOURGE_ISA {
namespace {

// The mean and the mean square of a row's differences from a centre. It sums in fp32, but moves to
// fp64 every few pieces, so that a row's width costs no accuracy.
class Moments {
 public:
  struct Means {
    double value, square;

    [[nodiscard]] FOURGE_INLINE double variance() const { return larger(square - value * value, 0.0); }
    // Otherwise the mean's square cancels most of the mean square, or the squares overflowed.
    [[nodiscard]] FOURGE_INLINE bool accurate() const {
      return value * value <= variance() && square <= kLargestFloat;
    }
  };

  FOURGE_INLINE void add(Vectors& piece, float centre) {
    std::array<Floats, 2> values{};
    std::array<Floats, 2> squares{};
    piece.for_each([&](Floats value, int at) {
      const int chain = at / kLanes % 2;
      const Floats difference = value - centre;
      values[chain] += difference;
      squares[chain] = Simd::multiply_add(difference, difference, squares[chain]);
    });
    recent_values_ += values[0] + values[1];
    recent_squares_ += squares[0] + squares[1];
    if (++pieces_ % kRecentPieces == 0) carry();
  }

  FOURGE_INLINE Means means(int64_t count) {
    carry();
    return {values_ / static_cast<double>(count), squares_ / static_cast<double>(count)};
  }

 private:
  static constexpr unsigned kRecentPieces = 32;

  FOURGE_INLINE void carry() {
    for (int lane = 0; lane < kLanes; ++lane) {
      values_ += recent_values_[lane];
      squares_ += recent_squares_[lane];
    }
    recent_values_ = recent_squares_ = Floats{};
  }

  Floats recent_values_{};
  Floats recent_squares_{};
  double values_ = 0;
  double squares_ = 0;
  unsigned pieces_ = 0;
};

constexpr auto kAdd = [](Floats a, Floats b) { return a + b; };
constexpr auto kMultiply = [](Floats a, Floats b) { return a * b; };

class RowNorm {
 public:
  RowNorm(const fourge_norm_args& args, int64_t batch, int64_t row)
      : buffer_(args.x, batch, row),
        x_(args.x, nullptr, args.x, {batch, row}),
        residual_(args.residual, nullptr, args.x, {batch, row}),
        weight_(args.weight, nullptr, args.x, {batch, row}),
        bias_(args.bias, nullptr, args.x, {batch, row}),
        scale_(args.scale, &args.scale_table, args.x, {batch, row}),
        shift_(args.shift, &args.shift_table, args.x, {batch, row}),
        smooth_(args.smooth, nullptr, args.x, {batch, row}),
        args_(args) {}

  void run() {
    read_and_measure();
    const fourge_output& out = args_.out;
    if (is_plain(out.tensor.type)) {
      return buffer_.for_each_slot([&](const Span& span, Piece& piece) {
        prefetch_next_row(out.tensor, span);
        normalized(span, piece).write(out.tensor, span, piece);
      });
    }
    const auto make = [&](const Span& span, Piece& piece) {
      normalized(span, piece).store_rounded(out.rounding, piece);
      piece.fill_from(span.count, 0);
    };
    buffer_.quantize(make, out.tensor, needs_row_scales(out));
  }

 private:
  // Leaves x plus the residual in the slot too.
  FOURGE_INLINE Vectors read_input(const Span& span, Piece& slot) {
    x_.prepare(span);
    residual_.prepare(span);
    Vectors values{};
    x_.apply(values, [](Floats /*zero*/, Floats x) { return x; });
    residual_.apply(values, kAdd);
    values.store_rounded(residual_.present() ? args_.x.type : FOURGE_FP32, slot);
    return values;
  }

  // The sum may have replaced x or the residual.
  [[gnu::noinline]] void read_input_again(const Span& span, Piece& slot) {
    if (args_.sum.type != FOURGE_NONE) return read_piece(args_.sum, span, slot);
    read_input(span, slot);
  }

  void read_and_measure() {
    Moments moments;
    buffer_.for_each_slot([&](const Span& span, Piece& piece) {
      Vectors values = read_input(span, piece);
      moments.add(values, 0);
      if (args_.sum.type == FOURGE_NONE) return;
      prefetch_next_row(args_.sum, span);
      write_span(piece.data(), args_.sum, span);
    });
    Moments::Means means = moments.means(args_.x.columns);
    double variance = means.square;
    if (args_.kind == FOURGE_LAYER_NORM) {
      // The second centre is exact for a row of equal values, so that they all become zero.
      for (int pass = 0; pass < 2 && !means.accurate(); ++pass) {
        centre_ = static_cast<float>(centre_ + means.value);
        means = measure_from_centre();
      }
      correction_ = static_cast<float>(means.value);
      variance = means.variance();
    }
    factor_ = static_cast<float>(1 / __builtin_sqrt(variance + args_.eps));
  }

  // Differences from a rounded mean lose nothing, however large it is.
  Moments::Means measure_from_centre() {
    Moments moments;
    const auto read = [&](const Span& span, Piece& piece) { read_input_again(span, piece); };
    buffer_.revisit(read, [&](const Span& span, Piece& piece) {
      piece.fill_from(span.count, centre_);
      Vectors values;
      values.load_from(piece);
      moments.add(values, centre_);
    });
    return moments.means(args_.x.columns);
  }

  // The results for a slot's inputs, before their rounding.
  FOURGE_INLINE Vectors normalized(const Span& span, Piece& slot) {
    if (!RowBuffer::keeps(span)) read_input_again(span, slot);
    prefetch_next_row(args_.x, span);
    prefetch_next_row(args_.residual, span);
#pragma GCC unroll 5
    for (Operand* operand : {&weight_, &bias_, &scale_, &shift_, &smooth_}) operand->prepare(span);
    const Floats factor = broadcast(factor_);
    const Floats offset = -correction_ * factor;
    Vectors values;
    values.load_from(slot);
    values.for_each(
        [&](Floats& value, int /*at*/) { value = Simd::multiply_add(value - centre_, factor, offset); });
    weight_.apply(values, kMultiply);
    bias_.apply(values, kAdd);
    scale_.apply(values, [](Floats value, Floats scale) { return Simd::multiply_add(value, scale, value); });
    shift_.apply(values, kAdd);
    smooth_.apply(values, kMultiply);
    return values;
  }

  RowBuffer buffer_;
  Operand x_, residual_, weight_, bias_, scale_, shift_, smooth_;
  const fourge_norm_args& args_;
  float centre_ = 0;  // the mean is centre_ + correction_
  float correction_ = 0;
  float factor_ = 0;
};

}  // namespace

void norm(const fourge_context& context, const fourge_norm_args& args) {
  for_each_row(context, args.x, [&](int64_t batch, int64_t row) { RowNorm(args, batch, row).run(); });
}

}  // namespace fourge::cpu::FOURGE_ISA
