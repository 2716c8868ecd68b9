// Element-wise steps on a piece that stays in registers. Passes through the stack would cost a norm
// more than its arithmetic.
#pragma once

#include "cpu/kernels/elements.hpp"
#include "cpu/kernels/pieces.hpp"

namespace fourge::cpu::FOURGE_ISA {

// Whether a span is a whole piece of adjacent bf16 values, which need no detour through the stack.
FOURGE_INLINE bool is_bf16_piece(const fourge_tensor& t, const Span& span) {
  return t.type == FOURGE_BF16 && t.column_stride == 1 && span.count == kPiece;
}

// A piece in registers, as far as the instruction set has them.
struct Vectors : std::array<Floats, kRun> {
  // Calls body(vector, the index of its first element).
  template <class Body>
  FOURGE_INLINE void for_each(const Body& body) {
#pragma GCC unroll 16
    for (int i = 0; i < kRun; ++i) body((*this)[i], i * kLanes);
  }

  FOURGE_INLINE void load_from(const Piece& piece) {
    for_each([&](Floats& value, int at) { value = load<Floats>(&piece[at]); });
  }

  FOURGE_INLINE void store_to(Piece& piece) {
    for_each([&](Floats value, int at) { store(&piece[at], value); });
  }

  // Rounds the values as a tensor of that plain type would, and stores them.
  FOURGE_INLINE void store_rounded(fourge_type plain, Piece& piece) {
    if (plain == FOURGE_BF16) for_each([](Floats& value, int /*at*/) { value = round_to_bf16(value); });
    store_to(piece);
    if (plain != FOURGE_FP16) return;
    round_piece(plain, piece.data());
    load_from(piece);
  }

  // Stores a span of a plain tensor, with `scratch` for those that cannot be written directly.
  FOURGE_INLINE void write(const fourge_tensor& t, const Span& span, Piece& scratch) {
    if (!is_bf16_piece(t, span)) {
      store_to(scratch);
      return write_span(scratch.data(), t, span);
    }
    Bf16* to = static_cast<Bf16*>(t.data) + element_index(t, span.batch, span.row, span.column);
    for_each([&](Floats value, int at) { Simd::store_high_halves(to + at, bf16_high_halves(value)); });
  }
};

// The row of an optional, broadcast tensor that applies to one row of x, plus that of its table.
class Operand {
 public:
  FOURGE_INLINE Operand(const fourge_tensor& t, const fourge_tensor* table, const fourge_tensor& x,
                        RowIndex row) {
    for (const fourge_tensor* term : {&t, table}) {
      if (term == nullptr || term->type == FOURGE_NONE) continue;
      const bool alike = term->batches == x.batches && term->rows == x.rows;
      terms_[count_++] = {term, alike ? row : broadcast_row(*term, x, row.batch, row.row)};
    }
  }

  [[nodiscard]] FOURGE_INLINE bool present() const { return count_ > 0; }

  // Comes before the values are loaded, since a call would move them out of their registers.
  FOURGE_INLINE void prepare(const Span& span) {
    if (!present()) return;
    const auto& [tensor, index] = terms_[0];
    if (count_ == 1 && is_bf16_piece(*tensor, span)) {
      in_place_ = static_cast<const Bf16*>(tensor->data) +
                  element_index(*tensor, index.batch, index.row, span.column);
    } else {
      expand(span);
    }
  }

  // Sets each value to combine(value, the operand's value), if there is an operand.
  template <class Combine>
  FOURGE_INLINE void apply(Vectors& values, const Combine& combine) const {
    if (const Bf16* own = in_place_; own != nullptr) {
      values.for_each([&](Floats& value, int at) { value = combine(value, load_values(own + at)); });
    } else if (present()) {
      values.for_each([&](Floats& value, int at) { value = combine(value, load<Floats>(&expanded_[at])); });
    }
  }

 private:
  struct Term {
    const fourge_tensor* tensor;
    RowIndex index;

    FOURGE_INLINE void read(const Span& span, Piece& piece) const {
      read_piece(*tensor, {index.batch, index.row, span.column, span.count}, piece);
    }
  };

  [[gnu::noinline]] void expand(const Span& span) {
    in_place_ = nullptr;
    terms_[0].read(span, expanded_);
    if (count_ == 1) return;
    Piece table;
    terms_[1].read(span, table);
    for (int i = 0; i < kPiece; ++i) expanded_[i] += table[i];
  }

  Piece expanded_;
  std::array<Term, 2> terms_;
  int count_ = 0;
  const Bf16* in_place_ = nullptr;
};

}  // namespace fourge::cpu::FOURGE_ISA
