// Quantizing and dequantizing whole tensors.
#include "cpu/kernels/operations.hpp"
#include "cpu/kernels/row_buffer.hpp"
#include "cpu/threads.hpp"

namespace fourge::cpu::FOURGE_ISA {
namespace {

// Writes the global scales of a tensor that has one in all, or one for each batch.
void find_shared_scales(const fourge_context& context, const fourge_tensor& x, const fourge_tensor& out) {
  float* scales = out.global_scale;
  for (int64_t i = 0; i < global_scale_count(out); ++i) scales[i] = 0;
  for_each_row(context, x, [&](int64_t batch, int64_t row) {
    Peak peak = peak_for(out.type);
    for_each_span(x, batch, row, [&](const Span& span) {
      Piece piece;
      read_piece(x, span, piece);
      peak.add(piece);
    });
    raise_atomically(&scales[global_scale_index(out, batch, row)], float_of(peak.bits()));
  });
  for (int64_t i = 0; i < global_scale_count(out); ++i) {
    scales[i] = global_scale_for(out.type, bits_of(scales[i]));
  }
}

}  // namespace

void quantize_tensor(const fourge_context& context, const fourge_quantize_args& args) {
  const bool computed = needs_row_scales({args.out, args.x.type, args.global_scale_given});
  const bool per_row = args.out.global_scope == FOURGE_PER_ROW;
  if (computed && !per_row && args.out.global_scale != nullptr) find_shared_scales(context, args.x, args.out);
  const auto read = [&](const Span& span, Piece& piece) {
    prefetch_next_row(args.x, span);
    read_piece(args.x, span, piece);
  };
  for_each_row(context, args.x, [&](int64_t batch, int64_t row) {
    RowBuffer(args.x, batch, row).quantize(read, args.out, computed && per_row);
  });
}

void dequantize_tensor(const fourge_context& context, const fourge_tensor& x, const fourge_tensor& out) {
  for_each_row(context, x, [&](int64_t batch, int64_t row) {
    for_each_span(x, batch, row, [&](const Span& span) {
      Piece piece;
      read_piece(x, span, piece);
      write_span(piece.data(), out, span);
    });
  });
}

}  // namespace fourge::cpu::FOURGE_ISA
