// The launch before a grouped product: its first blocks sort, and each of the others prepares a row.
#include "cuda/moe/input_row.cuh"
#include "cuda/moe/kernels.hpp"
#include "cuda/moe/sort.cuh"
#include "cuda/rows/kernel.cuh"

namespace fourge::gpu {
namespace {

constexpr int kMostThreads = 512;

// Lanes 2i and 2i + 1 hold the halves of 32 columns, and each stores two of their chunks.
FOURGE_DEVICE void store_paired(const fourge_tensor& t, Place at, const Run& run) {
  Run reordered;
#pragma unroll
  for (int i = 0; i < kRun; ++i) reordered[i] = run[i % 4 * 4 + i / 4];
  auto [words] = narrow_run(t.type, reordered);
#pragma unroll
  for (int i = 0; i < 4; ++i) exchange(words[i], words[i + 4], 1);
  if (columns_from(t, at) <= 0) return;
  auto* chunks = reinterpret_cast<uint4*>(SixteenBitRun::address(t, at));
  chunks[0] = {words[0], words[1], words[4], words[5]};
  chunks[1] = {words[2], words[3], words[6], words[7]};
}

struct SixteenBitWriter {
  const InputRow& row;
  const fourge_tensor& out;
  OperandForm form;

  [[nodiscard]] FOURGE_DEVICE bool needs_peak() const { return row.needs_peak(); }
  [[nodiscard]] FOURGE_DEVICE uint32_t peak(const Run& run) const { return run.finite_peak(); }

  [[nodiscard]] FOURGE_DEVICE float begin(Place at, uint32_t peak) const {
    const float scale = row.scale(peak);
    store_row_scale(out, at, scale);
    return scale;
  }

  FOURGE_DEVICE void write(Place at, const Run& run, float scale) const {
    if (form == OperandForm::kSplit) return SplitWriter{{}, out}.write(at, run, 1);
    const Run values = row.sixteen_bit(run, scale);
    form == OperandForm::kPaired ? store_paired(out, at, values) : store_run(out, at, values);
  }
};

struct Job {
  Sort sort;
  ExpertInput input;
  OperandForm form;
  fourge_tensor operand;
  uint32_t lookahead;  // rows
};

template <bool EightBit>
FOURGE_DEVICE void prepare_row(const Job& job, int index, BlockReducer& reducer) {
  const ExpertInput& input = job.input;
  int pair = 0;
  int expert = 0;
  int source = index;
  if (!is_shared_by_slots(input)) {
    pair = input.x_rows == RowsBy::kPlace ? job.sort.groups.pairs[index] : index;
    expert = pair < 0 ? FOURGE_NO_EXPERT : expert_of(input.routing, pair, job.sort.experts);
    if (expert < 0) return;
    if (input.x_rows == RowsBy::kToken) source = static_cast<uint32_t>(pair) / top_k(input.routing);
  }
  const InputRow row(input, source, pair, expert);
  const Place first{0, index, static_cast<int>(threadIdx.x) * kRun};
  const int columns = static_cast<int>(input.x.columns);
  if constexpr (EightBit) {
    write_row(row, W4a8Writer{job.operand}, first, columns, reducer);
  } else {
    write_row(row, SixteenBitWriter{row, job.operand, job.form}, first, columns, reducer);
  }
}

template <bool EightBit>
__global__ void __launch_bounds__(kMostThreads, 2) dispatch_kernel(const __grid_constant__ Job job) {
  let_next_kernel_start();
  if (blockIdx.x < job.sort.blocks) {
    __shared__ Sorter::Shared shared;
    Sorter sorter(job.sort, shared);
    wait_for_earlier_kernels();
    return sorter.run();
  }
  const uint32_t index = blockIdx.x - job.sort.blocks;
  const fourge_tensor& x = job.input.x;
  if (threadIdx.x == 0 && is_plain(x.type) && x.batches == 1) {
    if (index < min(job.lookahead, narrow(x.rows))) prefetch_row(x, {0, static_cast<int>(index), 0});
    if (index + job.lookahead < x.rows) prefetch_row(x, {0, static_cast<int>(index + job.lookahead), 0});
  }
  BlockReducer reducer;
  wait_for_earlier_kernels();
  prepare_row<EightBit>(job, static_cast<int>(index), reducer);
}

}  // namespace

void dispatch(const Queue& queue, const Dispatch& job) {
  constexpr int kPairsPerBlock = 2048;
  constexpr int kMostSortingBlocks = 32;
  const ExpertInput& input = job.input;
  const int pairs = pair_count(input.routing);
  const int sorting_blocks = job.sorts ? smaller(ceil_div(pairs, kPairsPerBlock), kMostSortingBlocks) : 0;
  const int rows = job.form == OperandForm::kAsGiven ? 0 : row_count(input);
  const int threads = larger(threads_for_rows(queue.device(), rows, input.x.columns, kMostThreads), job.sorts ? 256 : 0);
  const Sort sort{input.routing, job.groups, job.expert_counts, static_cast<int>(input.experts.w.batches), sorting_blocks};
  queue.launch(job.form == OperandForm::kW4a8 ? dispatch_kernel<true> : dispatch_kernel<false>,
               {dim3(sorting_blocks + rows), threads}, {sort, input, job.form, job.operand, lookahead_rows(input.x.columns)});
}

}  // namespace fourge::gpu
