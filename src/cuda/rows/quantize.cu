#include "cuda/rows/kernel.cuh"
#include "cuda/rows/rows.hpp"
#include "cuda/rows/writers.cuh"

namespace fourge::gpu {
namespace {

// A global scale grows with amax, so a matrix's is the largest of its rows'.
struct SharedScaleWriter {
  fourge_tensor out;

  [[nodiscard]] FOURGE_DEVICE bool needs_peak() const { return true; }
  [[nodiscard]] FOURGE_DEVICE uint32_t peak(const Run& run) const { return run.finite_peak(); }

  [[nodiscard]] FOURGE_DEVICE float begin(Place at, uint32_t peak) const {
    auto* scale = reinterpret_cast<uint32_t*>(out.global_scale) + global_scale_index(out, at.batch, at.row);
    if (at.column == 0) atomicMax(scale, bits_of(Nvfp4::global_scale(float_of(peak))));
    return 0;
  }

  FOURGE_DEVICE void write(Place /*at*/, const Run& /*run*/, float /*scale*/) const {}
};

struct Fill {
  float* values;
  int64_t count;
  float value;
};

__global__ void fill_kernel(const Fill fill) {
  wait_for_earlier_kernels();
  for (int64_t i = threadIdx.x; i < fill.count; i += blockDim.x) fill.values[i] = fill.value;
}

template <class Format>
void quantize_fp4(const Queue& queue, const fourge_quantize_args& args) {
  const fourge_tensor& out = args.out;
  const bool computed = args.global_scale_given == 0 && out.global_scale != nullptr;
  const bool per_row = out.global_scope == FOURGE_PER_ROW;
  if (computed && !per_row) {
    queue.launch(fill_kernel, {1, 256}, {out.global_scale, global_scale_count(out), Format::global_scale(0)});
    if (out.type == FOURGE_NVFP4) for_each_row(queue, PlainSource{args.x}, SharedScaleWriter{out});
  }
  for_each_row(queue, PlainSource{args.x}, Fp4Writer<Format>{out, computed && per_row});
}

}  // namespace

void quantize(const Queue& queue, const fourge_quantize_args& args) {
  if (args.out.type == FOURGE_NVFP4) return quantize_fp4<Nvfp4>(queue, args);
  if (args.out.type == FOURGE_MXFP4) return quantize_fp4<Mxfp4>(queue, args);
  for_each_row(queue, PlainSource{args.x}, W4a8Writer{args.out});
}

void dequantize(const Queue& queue, const fourge_tensor& x, const fourge_tensor& out) {
  for_each_row(queue, QuantizedSource{x, true}, PlainWriter{{}, out});
}

void prepare_operand(const Queue& queue, Preparation preparation, const fourge_linear_args& args,
                     const fourge_tensor& operand) {
  const PlainSource plain{args.x};
  const fourge_tensor& w = args.w;
  switch (preparation) {
    case Preparation::kNone:
      return;
    case Preparation::kCopy:
      return for_each_row(queue, plain, PlainWriter{{}, operand});
    case Preparation::kExpand:
      return for_each_row(queue, QuantizedSource{args.x, false}, PlainWriter{{}, operand});
    case Preparation::kSplit:
      return for_each_row(queue, plain, SplitWriter{{}, operand});
    case Preparation::kW4a8:
      return for_each_row(queue, plain, W4a8Writer{operand});
    case Preparation::kW4a4:
      if (w.type == FOURGE_NVFP4)
        return for_each_row(queue, plain, W4a4Writer<Nvfp4>{operand, w.type, w.block, args.input_scale});
      return for_each_row(queue, plain, W4a4Writer<Mxfp4>{operand, w.type, w.block, args.input_scale});
  }
}

}  // namespace fourge::gpu
