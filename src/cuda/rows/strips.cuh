// The row-wise kernel for work that is bound by instructions. A block takes a strip of adjacent rows, and
// each thread keeps to one run's columns, so that what depends on the columns alone is done once.
//
// A Transform has:
//   kMaxThreads                          which sets its registers, and so the threads that an SM holds
//   x                                    the plain tensor whose rows these are
//   prefetch(first)                      called by the first strip of each group
//   columns(first)                       what a thread keeps for the whole strip
//   apply(at, run, columns, reducer)     called by the whole block, with runs of x
#pragma once

#include "cuda/rows/reducer.cuh"
#include "cuda/rows/run.cuh"
#include "cuda/runtime.hpp"

namespace fourge::gpu {

// A thread's runs in the rows of a strip. If `ahead`, it keeps the next row's loads in flight.
class StripReader {
 public:
  static bool can_read_ahead(const fourge_tensor& x) {
    return x.type != FOURGE_FP32 && has_aligned_rows(x) && x.columns % kRun == 0;
  }

  FOURGE_DEVICE StripReader(const fourge_tensor& x, Place first, bool ahead)
      : x_(x), source_(SixteenBitRun::address(x, first)), ahead_(ahead) {
    if (ahead && columns_from(x, first) > 0) next_ = SixteenBitRun::load_aligned(source_);
  }

  FOURGE_DEVICE Run read(Place at, bool last) {
    Run run = widen(x_.type, next_);
    source_ += x_.row_stride;
    if (ahead_ && !last && columns_from(x_, at) > 0) next_ = SixteenBitRun::load_aligned(source_);
    if (!ahead_) run = load_run(x_, at);
    return run;
  }

 private:
  const fourge_tensor& x_;
  const uint16_t* source_;
  bool ahead_;
  SixteenBitRun next_{};
};

template <class Transform, class Writer>
struct StripJob {
  Transform transform;
  Writer writer;
  uint32_t group_rows, strips_per_group, strip_rows;
  bool reads_ahead;
};

template <class Transform, class Writer>
__global__ void __launch_bounds__(Transform::kMaxThreads, 1)
    strip_kernel(const __grid_constant__ StripJob<Transform, Writer> job) {
  const fourge_tensor& x = job.transform.x;
  const uint32_t rows = x.rows;
  const uint32_t in_group = blockIdx.x % job.strips_per_group * job.strip_rows;
  const uint32_t start = blockIdx.x / job.strips_per_group * job.group_rows + in_group;
  Place at{static_cast<int>(start / rows), static_cast<int>(start % rows),
           static_cast<int>(threadIdx.x) * kRun};
  const int last = at.row + min(job.strip_rows, job.group_rows - in_group) - 1;
  if (in_group == 0) job.transform.prefetch(at);
  BlockReducer reducer;
  let_next_kernel_start();
  wait_for_earlier_kernels();

  StripReader reader(x, at, job.reads_ahead);
  const bool scaled_by_row = job.writer.out.global_scope == FOURGE_PER_ROW;
  float scale = scaled_by_row ? 0 : job.writer.begin(at, 0);
  const auto columns = job.transform.columns(at);
#pragma unroll 1
  for (; at.row <= last; ++at.row) {
    Run run = reader.read(at, at.row == last);
    job.transform.apply(at, run, columns, reducer);
    if (scaled_by_row)
      scale = job.writer.begin(at, job.writer.needs_peak() ? reducer.largest(job.writer.peak(run)) : 0);
    job.writer.write(at, run, scale);
  }
}

template <class Transform>
bool fits_strips(const fourge_tensor& x) {
  return x.columns <= Transform::kMaxThreads * kRun;
}

// No strip crosses a multiple of `group_rows`, which divides the rows of a batch.
template <class Transform, class Writer>
void for_each_strip(const Queue& queue, const Transform& transform, const Writer& writer,
                    int64_t group_rows) {
  constexpr int kLongestStrip = 32;  // longer ones save little more, and balance worse
  const fourge_tensor& x = transform.x;
  const int64_t rows = x.batches * x.rows;
  if (rows == 0) return;
  const int threads = static_cast<int>(larger<int64_t>(ceil_div(x.columns, kWarp * kRun), 1)) * kWarp;
  // The strips fill whole waves of blocks, as nearly as the groups allow.
  const int64_t wave = int64_t{queue.device().sms} * (Transform::kMaxThreads / threads);
  const int64_t wanted = wave * ceil_div(rows, wave * kLongestStrip);
  const int64_t groups = rows / group_rows;
  const int64_t strip_rows =
      smaller<int64_t>(ceil_div(group_rows, larger<int64_t>(wanted / groups, 1)), kLongestStrip);
  const int64_t strips_per_group = ceil_div(group_rows, strip_rows);
  queue.launch(strip_kernel<Transform, Writer>, {dim3(groups * strips_per_group), threads},
               {transform, writer, static_cast<uint32_t>(group_rows), static_cast<uint32_t>(strips_per_group),
                static_cast<uint32_t>(strip_rows), StripReader::can_read_ahead(x)});
}

}  // namespace fourge::gpu
