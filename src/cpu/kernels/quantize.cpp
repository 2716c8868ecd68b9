// Quantizing and dequantizing whole tensors.
#include <atomic>

#include "cpu/kernels/operations.hpp"
#include "cpu/kernels/pieces.hpp"
#include "cpu/threads.hpp"

namespace fourge::cpu::FOURGE_ISA {
namespace {

// Of `count` rows from `first`, counted through the batches.
float finite_amax(const fourge_context& context, const fourge_tensor& x, int64_t first, int64_t count) {
  std::atomic<uint32_t> peak{0};
  for_each_task(context, {count, x.columns}, [&](int64_t task) {
    const uint32_t found = finite_row_peak(x, (first + task) / x.rows, (first + task) % x.rows);
    uint32_t known = peak.load(std::memory_order_relaxed);
    while (known < found && !peak.compare_exchange_weak(known, found, std::memory_order_relaxed)) {
    }
  });
  return float_of(peak.load());
}

// Writes the index-th global scale, where each covers `count` rows.
void compute_global_scale(const fourge_context& context, const fourge_quantize_args& args, int64_t index,
                          int64_t count) {
  args.out.global_scale[index] = args.out.type == FOURGE_NVFP4
                                     ? Nvfp4::global_scale(finite_amax(context, args.x, index * count, count))
                                     : Mxfp4::global_scale(0);
}

void quantize_fp4_row(const fourge_tensor& x, const fourge_tensor& out, int64_t batch, int64_t row) {
  const float global = global_scale(out, batch, row);
  for_each_span(x, batch, row, [&](const Span& span) {
    const Fp4Piece encoded = encode_fp4(read_piece(x, span), out, global);
    memcpy(row_codes(out, batch, row) + span.column / 2, encoded.codes.data(), span.count / 2);
    const SpanScales scales(out, span);
    for (int run = 0; run < span.count / kRun; ++run) scales[run] = encoded.run_scales[run];
  });
}

void quantize_fp4(const fourge_context& context, const fourge_quantize_args& args) {
  const fourge_tensor& out = args.out;
  const bool computed = args.global_scale_given == 0 && out.global_scale != nullptr;
  const bool per_row = out.global_scope == FOURGE_PER_ROW;
  if (computed && !per_row) {
    const int64_t rows_each = out.global_scope == FOURGE_PER_BATCH ? out.rows : out.batches * out.rows;
    for (int64_t i = 0; i < global_scale_count(out); ++i) compute_global_scale(context, args, i, rows_each);
  }
  for_each_row(context, out, [&](int64_t batch, int64_t row) {
    // Here the row is read from memory only once. One task stays on its thread.
    if (computed && per_row) compute_global_scale(context, args, global_scale_index(out, batch, row), 1);
    quantize_fp4_row(args.x, out, batch, row);
  });
}

void quantize_int8(const fourge_context& context, const fourge_tensor& x, const fourge_tensor& out) {
  const int64_t runs = out.columns / kRun;
  const size_t padding = int8_row_bytes(out.columns) - runs * sizeof(Int8Block);
  for_each_row(context, out, [&](int64_t batch, int64_t row) {
    Int8Block* blocks = int8_row(out, batch, row);
    out.global_scale[global_scale_index(out, batch, row)] = encode_int8_row(x, batch, row, blocks, 1);
    if (padding > 0) memset(blocks + runs, 0, padding);
  });
}

}  // namespace

void quantize_tensor(const fourge_context& context, const fourge_quantize_args& args) {
  if (is_fp4(args.out.type)) return quantize_fp4(context, args);
  quantize_int8(context, args.x, args.out);
}

void dequantize_tensor(const fourge_context& context, const fourge_tensor& x, const fourge_tensor& out) {
  for_each_row(context, x, [&](int64_t batch, int64_t row) {
    for_each_span(x, batch, row,
                  [&](const Span& span) { write_span(read_piece(x, span).data(), out, span); });
  });
}

}  // namespace fourge::cpu::FOURGE_ISA
