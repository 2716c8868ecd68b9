// Holds a row in fp32, for work that must see all of a row before it can write any of it.
#pragma once

#include "cpu/kernels/encoders.hpp"

namespace fourge::cpu::FOURGE_ISA {

// It keeps a row's first kColumns values. Later pieces share one slot, and are made again each time
// that they are needed. make(span, piece) fills a piece, with zeros after the span.
class RowBuffer {
 public:
  // `shape` gives the number of columns.
  FOURGE_INLINE RowBuffer(const fourge_tensor& shape, int64_t batch, int64_t row)
      : shape_(shape), batch_(batch), row_(row) {}

  static FOURGE_INLINE bool keeps(const Span& span) { return span.column < kColumns; }

  // Calls body(span, slot) along the row.
  template <class Body>
  FOURGE_INLINE void for_each_slot(const Body& body) {
    for_each_span(shape_, batch_, row_,
                  [&](const Span& span) { body(span, slots_[smaller(span.column, kColumns) / kPiece]); });
  }

  // Makes the row, and returns its peak.
  template <class Make>
  FOURGE_INLINE uint32_t fill(const Make& make, Peak peak) {
    for_each_slot([&](const Span& span, Piece& piece) {
      make(span, piece);
      peak.add(piece);
    });
    return peak.bits();
  }

  // Calls body(span, piece) along a row that has been made.
  template <class Make, class Body>
  FOURGE_INLINE void revisit(const Make& make, const Body& body) {
    for_each_slot([&](const Span& span, Piece& piece) {
      if (!keeps(span)) make(span, piece);
      body(span, piece);
    });
  }

  // Makes the row and quantizes it into `out`, first finding the row's global scale if it has its own.
  template <class Make>
  FOURGE_INLINE void quantize(const Make& make, const fourge_tensor& out, bool finds_scale) {
    const auto write = [&](const Span& span, Piece& piece) {
      const int earlier = keeps(span) ? span.column / kPiece % kMostPieces : 0;
      const bool more_follow = keeps(span) && span.column + span.count < shape_.columns;
      if (more_follow && earlier + 1 < kMostPieces) return;
      const int columns = earlier * kPiece;
      quantize_pieces(&piece - earlier, out, {batch_, row_, span.column - columns, span.count + columns});
    };
    if (finds_scale) {
      out.global_scale[global_scale_index(out, batch_, row_)] =
          global_scale_for(out.type, fill(make, peak_for(out.type)));
      return revisit(make, write);
    }
    for_each_slot([&](const Span& span, Piece& piece) {
      make(span, piece);
      write(span, piece);
    });
  }

 private:
  static constexpr int64_t kColumns = 16384;
  static_assert(kColumns / kPiece % kMostPieces == 0);

  std::array<Piece, kColumns / kPiece + 1> slots_;
  const fourge_tensor& shape_;
  int64_t batch_, row_;
};

// A row's passes use memory in turns. Asking for the span below, in a plain tensor, keeps memory busy
// through all of them. That span may lie past the tensor.
FOURGE_INLINE void prefetch_next_row(const fourge_tensor& t, const Span& span) {
  if (!is_plain(t.type) || t.column_stride != 1) return;
  const int bytes = element_bytes(t.type);
  const uintptr_t first =
      reinterpret_cast<uintptr_t>(t.data) + element_index(t, span.batch, span.row + 1, span.column) * bytes;
#pragma GCC unroll 8
  for (int at = 0; at < span.count * bytes; at += kCacheLine) prefetch_to_l2(first + at);
}

}  // namespace fourge::cpu::FOURGE_ISA
