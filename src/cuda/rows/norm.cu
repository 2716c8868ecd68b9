// Layer and RMS norms. The width alone chooses the kernel, and no step may be contracted, so the value
// before quantization has the same bits whatever is written.
#include "cuda/rows/kernel.cuh"
#include "cuda/rows/modulation.cuh"
#include "cuda/rows/rows.hpp"
#include "cuda/rows/strips.cuh"
#include "cuda/rows/writers.cuh"

namespace fourge::gpu {
namespace {

FOURGE_DEVICE float sum_of(const Run& run) {
  float halves[2] = {run[0], run[1]};
#pragma unroll
  for (int i = 2; i < kRun; ++i) halves[i % 2] = __fadd_rn(halves[i % 2], run[i]);
  return __fadd_rn(halves[0], halves[1]);
}

FOURGE_DEVICE float sum_of_squares(const Run& run) {
  float halves[2] = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) halves[i % 2] = fmaf(run[i], run[i], halves[i % 2]);
  return __fadd_rn(halves[0], halves[1]);
}

// The steps that both kernels take.
struct Norm {
  fourge_tensor x, residual, sum;
  Modulation modulation;
  // How often the mean is taken away. Sums of 16-bit values near a large mean are exact; those of fp32
  // values are not, and a second round removes their error.
  int centerings;
  float eps;
  float width, inverse_width;
  fourge_type rounding;  // fp32 for a plain output, whose store rounds

  explicit Norm(const fourge_norm_args& args)
      : x(args.x),
        residual(args.residual),
        sum(args.sum),
        modulation(args),
        centerings(args.kind == FOURGE_RMS_NORM ? 0
                   : x.type == FOURGE_FP32      ? 2
                                                : 1),
        eps(args.eps),
        width(static_cast<float>(larger<int64_t>(x.columns, 1))),
        inverse_width(1 / width),
        rounding(is_plain(args.out.tensor.type) ? FOURGE_FP32 : args.out.rounding) {}

  FOURGE_DEVICE void add_residual(Place at, Run& run) const {
    run += load_run(residual, at);
    round_run(x.type, run);
    if (sum.type != FOURGE_NONE) store_run(sum, at, run);
  }

  // A true division, so that a constant row's mean is its value.
  [[nodiscard]] FOURGE_DEVICE float mean(float total) const { return __fdiv_rn(total, width); }

  FOURGE_DEVICE void center(Place at, Run& run, float mean) const {
    run -= mean;
    run.zero_from(columns_from(x, at));
  }

  [[nodiscard]] FOURGE_DEVICE float inverse_deviation(float squares) const {
    return rsqrtf(fmaf(squares, inverse_width, eps));
  }

  FOURGE_DEVICE void finish(Run& run, float inverse_deviation, const Affine& affine) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      run[i] = fmaf(__fmul_rn(run[i], inverse_deviation), affine.factor[i], affine.offset[i]);
    round_run(rounding, run);
  }
};

// The Transform of rows that fit a block's registers.
struct HeldNorm : Norm {
  static constexpr int kMaxThreads = 768;

  using Norm::Norm;

  FOURGE_DEVICE void prefetch(Place first) const {
    if (threadIdx.x == 0) prefetch_row(residual, first);
    modulation.prefetch(first);
  }

  [[nodiscard]] FOURGE_DEVICE Affine columns(Place first) const { return modulation.affine(first); }

  FOURGE_DEVICE void apply(Place at, Run& run, const Affine& affine, BlockReducer& reducer) const {
    if (residual.type != FOURGE_NONE) {
      if (threadIdx.x == 0 && at.row + 1 < x.rows) prefetch_row(residual, {at.batch, at.row + 1, 0});
      add_residual(at, run);
    }
#pragma unroll 1
    for (int i = 0; i < centerings; ++i) center(at, run, mean(reducer.sum(sum_of(run))));
    finish(run, inverse_deviation(reducer.sum(sum_of_squares(run))), affine);
  }
};

// A wider row is read again, from the cache, for each step. A thread reads only the runs that it writes,
// so the outputs may be the inputs.
class WideRow {
 public:
  FOURGE_DEVICE WideRow(const Norm& norm, Place first, BlockReducer& reducer) : norm_(norm) {
#pragma unroll 1
    for (int step = 0; step <= norm.centerings; ++step) {
      const bool last = step == norm.centerings;
      float total = 0;
#pragma unroll 1
      for (Place at = first; at.column < norm.x.columns; at.column += blockDim.x * kRun) {
        const Run run = centered(at);
        total = __fadd_rn(total, last ? sum_of_squares(run) : sum_of(run));
      }
      total = reducer.sum(total);
      summed_ = norm.sum.type != FOURGE_NONE;
      if (last) {
        inverse_deviation_ = norm.inverse_deviation(total);
      } else if (step == 0) {
        mean_ = norm.mean(total);
      } else {
        mean_error_ = norm.mean(total);
      }
    }
  }

  [[nodiscard]] FOURGE_DEVICE Run load(Place at) const {
    const Affine affine = norm_.modulation.affine(at);
    Run run = centered(at);
    norm_.finish(run, inverse_deviation_, affine);
    return run;
  }

 private:
  [[nodiscard]] FOURGE_DEVICE Run centered(Place at) const {
    Run run = load_run(summed_ ? norm_.sum : norm_.x, at);
    if (!summed_ && norm_.residual.type != FOURGE_NONE) norm_.add_residual(at, run);
    run -= mean_;
    norm_.center(at, run, mean_error_);
    return run;
  }

  const Norm& norm_;
  bool summed_ = false;  // `sum` is written, and may have replaced x or the residual
  float mean_ = 0, mean_error_ = 0, inverse_deviation_ = 0;
};

struct WideNorm : Norm {
  static constexpr int kMaxThreads = 512;

  using Norm::Norm;

  FOURGE_DEVICE void prefetch(Place row) const { prefetch_row(x, row); }
  FOURGE_DEVICE WideRow open(Place first, BlockReducer& reducer) const { return {*this, first, reducer}; }
};

template <class Writer>
void normalize_strips(const Queue& queue, const fourge_norm_args& args, const Writer& writer) {
  const HeldNorm norm(args);
  for_each_strip(queue, norm, writer, norm.modulation.group_rows());
}

template <class Writer>
void normalize(const Queue& queue, const fourge_norm_args& args, const Writer& writer) {
  if (fits_strips<HeldNorm>(args.x)) return normalize_strips(queue, args, writer);
  for_each_row(queue, WideNorm(args), writer);
}

}  // namespace

void norm(const Queue& queue, const fourge_norm_args& args) {
  const fourge_tensor& out = args.out.tensor;
  const bool computed = args.out.global_scale_given == 0;
  if (out.batches * out.rows == 0) {
    // With no row to do it, an MX output's global scale is still written.
    if (computed && has_block_scales(out.type)) quantize(queue, {args.x, out, 0});
    return;
  }
  if (is_plain(out.type)) return normalize(queue, args, PlainWriter{{}, out});
  if (out.type == FOURGE_W4A8) return normalize(queue, args, W4a8Writer{out});
  if (out.type == FOURGE_NVFP4 && fits_strips<HeldNorm>(args.x))
    return normalize_strips(queue, args, QuantizedWriter<FOURGE_NVFP4>{out, computed});
  normalize(queue, args, QuantizedWriter<>{out, computed});
}

}  // namespace fourge::gpu
