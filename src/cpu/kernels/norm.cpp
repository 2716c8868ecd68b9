// Layer and RMS norms. One thread takes a row from memory to its output format.
#include "cpu/kernels/elements.hpp"
#include "cpu/kernels/operations.hpp"
#include "cpu/kernels/row_buffer.hpp"
#include "cpu/threads.hpp"

namespace fourge::cpu::FOURGE_ISA {
namespace {

// Sums in fp32, but moves to fp64 every few pieces, so that a row's width costs no accuracy.
class Total {
 public:
  template <class Term>
  FOURGE_INLINE void add(const Piece& piece, const Term& term) {
    std::array<Floats, 4> sums;
#pragma GCC unroll 16
    for (size_t i = 0; i < kRun; ++i) {
      const Floats value = term(load<Floats>(&piece[i * kLanes]));
      sums[i % 4] = i < 4 ? value : sums[i % 4] + value;
    }
    recent_ += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    if (++pieces_ % kRecentPieces == 0) carry();
  }

  FOURGE_INLINE double mean(int64_t count) {
    carry();
    return sum_ / static_cast<double>(count);
  }

 private:
  static constexpr unsigned kRecentPieces = 32;

  FOURGE_INLINE void carry() {
    for (int lane = 0; lane < kLanes; ++lane) sum_ += recent_[lane];
    recent_ = Floats{};
  }

  Floats recent_{};
  double sum_ = 0;
  unsigned pieces_ = 0;
};

// A piece in registers, as far as the instruction set has them. Stores are what a norm runs out of
// first, so a piece is stored only after all its operands.
struct Vectors : std::array<Floats, kRun> {
  // Sets each vector to function(vector, its first element's index).
  template <class Function>
  FOURGE_INLINE void update(const Function& function) {
#pragma GCC unroll 16
    for (int i = 0; i < kRun; ++i) (*this)[i] = function((*this)[i], i * kLanes);
  }

  FOURGE_INLINE void store_to(Piece& piece) const {
#pragma GCC unroll 16
    for (size_t i = 0; i < kRun; ++i) store(&piece[i * kLanes], (*this)[i]);
  }
};

// The row of an optional, broadcast tensor that applies to one row of x, plus that of its table.
class Operand {
 public:
  FOURGE_INLINE Operand(const fourge_tensor& t, const fourge_tensor* table, const fourge_tensor& x,
                        RowIndex row) {
    for (const fourge_tensor* term : {&t, table}) {
      if (term == nullptr || term->type == FOURGE_NONE) continue;
      terms_[count_++] = {term, broadcast_row(*term, x, row.batch, row.row)};
    }
    if (count_ != 1) return;
    const auto& [only, index] = terms_[0];
    if (only->type == FOURGE_BF16 && only->column_stride == 1) {
      bf16_row_ = static_cast<const Bf16*>(only->data) + element_index(*only, index.batch, index.row, 0);
    }
  }

  [[nodiscard]] FOURGE_INLINE bool present() const { return count_ > 0; }

  // Expands a span into `scratch`, unless apply() can read it in place.
  FOURGE_INLINE void prepare(const Span& span) {
    if (!present() || in_place(span)) return;
    read_term(0, span, scratch_);
    if (count_ == 1) return;
    Piece table;
    read_term(1, span, table);
    for (int i = 0; i < kPiece; ++i) scratch_[i] += table[i];
  }

  // Sets each value to combine(value, the operand's value), if there is an operand.
  template <class Combine>
  FOURGE_INLINE void apply(const Span& span, Vectors& values, const Combine& combine) const {
    if (in_place(span)) {
      const Bf16* own = bf16_row_ + span.column;
      values.update([&](Floats value, int at) { return combine(value, load_values(own + at)); });
    } else if (present()) {
      values.update([&](Floats value, int at) { return combine(value, load<Floats>(&scratch_[at])); });
    }
  }

 private:
  struct Term {
    const fourge_tensor* tensor;
    RowIndex index;
  };

  [[nodiscard]] FOURGE_INLINE bool in_place(const Span& span) const {
    return bf16_row_ != nullptr && span.count == kPiece;
  }

  FOURGE_INLINE void read_term(int term, const Span& span, Piece& piece) const {
    const auto& [tensor, index] = terms_[term];
    read_piece(*tensor, {index.batch, index.row, span.column, span.count}, piece);
  }

  Piece scratch_;
  std::array<Term, 2> terms_;
  int count_ = 0;
  const Bf16* bf16_row_ = nullptr;
};

constexpr auto kAdd = [](Floats a, Floats b) { return a + b; };
constexpr auto kMultiply = [](Floats a, Floats b) { return a * b; };

class RowNorm {
 public:
  RowNorm(const fourge_norm_args& args, int64_t batch, int64_t row)
      : buffer_(args.x, batch, row),
        args_(args),
        weight_(args.weight, nullptr, args.x, {batch, row}),
        bias_(args.bias, nullptr, args.x, {batch, row}),
        scale_(args.scale, &args.scale_table, args.x, {batch, row}),
        shift_(args.shift, &args.shift_table, args.x, {batch, row}),
        smooth_(args.smooth, nullptr, args.x, {batch, row}) {}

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
    if (args_.residual.type == FOURGE_NONE) return;
    Piece residual;
    read_piece(args_.residual, span, residual);
    for (int i = 0; i < kPiece; ++i) piece[i] += residual[i];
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
  void normalize(const Span& span, Piece& piece) {
    if (!RowBuffer::keeps(span)) read_input_again(span, piece);
    prefetch_next_row(args_.x, span);
    prefetch_next_row(args_.residual, span);
    for (Operand* operand : {&weight_, &bias_, &scale_, &shift_, &smooth_}) operand->prepare(span);
    Vectors values{};
    values.update([&](Floats /*zero*/, int at) {
      return (load<Floats>(&piece[at]) - centre_ - correction_) * factor_;
    });
    weight_.apply(span, values, kMultiply);
    bias_.apply(span, values, kAdd);
    scale_.apply(span, values, [](Floats value, Floats scale) { return value * (1 + scale); });
    shift_.apply(span, values, kAdd);
    smooth_.apply(span, values, kMultiply);
    values.store_to(piece);
    piece.fill_from(span.count, 0);
  }

  RowBuffer buffer_;
  const fourge_norm_args& args_;
  Operand weight_, bias_, scale_, shift_, smooth_;
  float centre_ = 0;
  float correction_ = 0;
  float factor_ = 0;
};

}  // namespace

void norm(const fourge_context& context, const fourge_norm_args& args) {
  for_each_row(context, args.x, [&](int64_t batch, int64_t row) { RowNorm(args, batch, row).run(); });
}

}  // namespace fourge::cpu::FOURGE_ISA
