// Layer and RMS norms. The width alone chooses the kernel, and no step may be contracted, so the value
// before quantization has the same bits whatever is written.
#include "cuda/rows/kernel.cuh"
#include "cuda/rows/modulation.cuh"
#include "cuda/rows/rows.hpp"
#include "cuda/rows/strips.cuh"
#include "cuda/rows/writers.cuh"

namespace fourge::gpu {
namespace {

// A run's sum, and its sum of squares.
FOURGE_DEVICE float2 sums_of(const Run& run) {
  float2 sums{run[0], __fmul_rn(run[0], run[0])};
#pragma unroll
  for (int i = 1; i < kRun; ++i) sums = {__fadd_rn(sums.x, run[i]), fmaf(run[i], run[i], sums.y)};
  return sums;
}

// One pass gives both, but the variance is accurate only while the mean is no larger than the deviation.
// Otherwise the mean is taken away and the row measured again; a second time removes that mean's error.
struct Moments {
  static constexpr int kMostCenterings = 2;

  float mean, variance;

  [[nodiscard]] FOURGE_DEVICE bool accurate() const {
    return __fmul_rn(mean, mean) <= variance && variance <= kLargestFloat;
  }
};

// The steps that both kernels take.
struct Norm {
  fourge_tensor x, residual, sum;
  Modulation modulation;
  bool keeps_mean;
  float eps;
  float width, inverse_width;
  fourge_type rounding;  // fp32 for a plain output, whose store rounds

  explicit Norm(const fourge_norm_args& args)
      : x(args.x),
        residual(args.residual),
        sum(args.sum),
        modulation(args),
        keeps_mean(args.kind == FOURGE_RMS_NORM),
        eps(args.eps),
        width(static_cast<float>(larger<int64_t>(x.columns, 1))),
        inverse_width(1 / width),
        rounding(is_plain(args.out.tensor.type) ? FOURGE_FP32 : args.out.rounding) {}

  FOURGE_DEVICE void add_residual(Place at, Run& run) const {
    run += load_run(residual, at);
    round_run(x.type, run);
    if (sum.type != FOURGE_NONE) store_run(sum, at, run);
  }

  [[nodiscard]] FOURGE_DEVICE Moments moments(float2 sums) const {
    // The quotient is corrected once, so that a constant row's mean is its value.
    const float rough = __fmul_rn(sums.x, inverse_width);
    const float mean = keeps_mean ? 0 : fmaf(fmaf(-rough, width, sums.x), inverse_width, rough);
    return {mean, fmaf(-mean, mean, __fmul_rn(sums.y, inverse_width))};
  }

  FOURGE_DEVICE void center(Place at, Run& run, float mean) const {
    run -= mean;
    run.zero_from(columns_from(x, at));
  }

  FOURGE_DEVICE void finish(Run& run, Moments moments, const Affine& affine) const {
    const float factor = rsqrtf(__fadd_rn(fabsf(moments.variance), eps));
    const float offset = __fmul_rn(-moments.mean, factor);
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      run[i] = fmaf(fmaf(run[i], factor, offset), affine.factor[i], affine.offset[i]);
    round_run(rounding, run);
  }
};

// The Transform of rows that fit a block's registers. Merely allowing for a residual would cost 5%.
template <bool HasResidual>
struct HeldNorm : Norm {
  static constexpr int kMaxThreads = 768;

  using Norm::Norm;

  FOURGE_DEVICE void prefetch(Place first) const { modulation.prefetch(first); }

  [[nodiscard]] FOURGE_DEVICE Affine columns(Place first) const { return modulation.affine(first); }

  FOURGE_DEVICE void apply(Place at, Run& run, const Affine& affine, BlockReducer& reducer) const {
    if constexpr (HasResidual) {
      if (threadIdx.x == 0 && at.row + 1 < x.rows) prefetch_row(residual, {at.batch, at.row + 1, 0});
      add_residual(at, run);
    }
    Moments found = moments(reducer.sums(sums_of(run)));
#pragma unroll 1
    for (int i = 0; !found.accurate() && i < Moments::kMostCenterings; ++i) {
      center(at, run, found.mean);
      found = moments(reducer.sums(sums_of(run)));
    }
    finish(run, found, affine);
  }
};

// A wider row is read again, from the cache, for each step. A thread reads only the runs that it writes,
// so the outputs may be the inputs.
class WideRow {
 public:
  FOURGE_DEVICE WideRow(const Norm& norm, Place first, BlockReducer& reducer) : norm_(norm) {
#pragma unroll 1
    for (int i = 0;; ++i) {
      float2 total{};
#pragma unroll 1
      for (Place at = first; at.column < norm.x.columns; at.column += blockDim.x * kRun) {
        const float2 sums = sums_of(centered(at));
        total = {__fadd_rn(total.x, sums.x), __fadd_rn(total.y, sums.y)};
      }
      moments_ = norm.moments(reducer.sums(total));
      summed_ = norm.sum.type != FOURGE_NONE;
      if (moments_.accurate() || i == Moments::kMostCenterings) return;
      mean_error_ = i == 0 ? 0 : moments_.mean;
      mean_ = i == 0 ? moments_.mean : mean_;
    }
  }

  [[nodiscard]] FOURGE_DEVICE Run load(Place at) const {
    const Affine affine = norm_.modulation.affine(at);
    Run run = centered(at);
    norm_.finish(run, moments_, affine);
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
  float mean_ = 0, mean_error_ = 0;
  Moments moments_;
};

struct WideNorm : Norm {
  static constexpr int kMaxThreads = 512;

  using Norm::Norm;

  FOURGE_DEVICE void prefetch(Place row) const { prefetch_row(x, row); }
  FOURGE_DEVICE WideRow open(Place first, BlockReducer& reducer) const { return {*this, first, reducer}; }
};

template <bool HasResidual, class Writer>
void normalize_strips(const Queue& queue, const fourge_norm_args& args, const Writer& writer) {
  const HeldNorm<HasResidual> norm(args);
  for_each_strip(queue, norm, writer, norm.modulation.group_rows());
}

template <class Writer>
void normalize(const Queue& queue, const fourge_norm_args& args, const Writer& writer) {
  if (!fits_strips<HeldNorm<false>>(args.x)) return for_each_row(queue, WideNorm(args), writer);
  if (args.residual.type != FOURGE_NONE) return normalize_strips<true>(queue, args, writer);
  normalize_strips<false>(queue, args, writer);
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
  if (out.type == FOURGE_NVFP4 && args.residual.type == FOURGE_NONE && fits_strips<HeldNorm<false>>(args.x))
    return normalize_strips<false>(queue, args, QuantizedWriter<FOURGE_NVFP4>{out, computed});
  normalize(queue, args, QuantizedWriter<>{out, computed});
}

}  // namespace fourge::gpu
