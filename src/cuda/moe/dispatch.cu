// The launch before a grouped product: its first blocks sort, and each of the others prepares a row.
#include "cuda/moe/input_row.cuh"
#include "cuda/moe/kernels.hpp"
#include "cuda/moe/sort.cuh"
#include "cuda/rows/kernel.cuh"

namespace fourge::gpu {
namespace {

constexpr int kMostThreads = 1024;

// Lanes 2i and 2i + 1 hold the halves of 32 columns, and each gets every other chunk of them, so that a store
// fills whole sectors.
FOURGE_DEVICE SixteenBitRun in_paired_order(fourge_type type, const Run& run) {
  Run reordered;
#pragma unroll
  for (int i = 0; i < kRun; ++i) reordered[i] = run[i % 4 * 4 + i / 4 % 2 * 2 + i / 8];
  auto [words] = narrow_run(type, reordered);
#pragma unroll
  for (int i = 0; i < 4; ++i) exchange(words[i], words[i + 4], 1);
  return {{words[0], words[1], words[4], words[5], words[2], words[3], words[6], words[7]}};
}

// Writes a row to `copies` rows of the operand. Lane j holds the index of copy j, negative for none.
template <bool EightBit, class Row>
struct OperandWriter {
  const Row& row;
  const fourge_tensor& out;
  OperandForm form;
  int own_target, copies;

  [[nodiscard]] FOURGE_DEVICE bool needs_peak() const { return EightBit || row.needs_peak(); }
  [[nodiscard]] FOURGE_DEVICE uint32_t peak(const Run& run) const {
    return EightBit ? run.peak() : run.finite_peak();
  }

  [[nodiscard]] FOURGE_DEVICE float begin(Place /*at*/, uint32_t peak) const {
    const float scale = EightBit ? w4a8_scale(peak) * row.scale(0) : row.scale(peak);
    if (threadIdx.x < copies && own_target >= 0 && out.global_scale != nullptr)
      out.global_scale[own_target] = scale;
    return EightBit ? 1 / w4a8_scale(peak) : scale;
  }

  FOURGE_DEVICE void write(Place at, const Run& run, float scale) const {
    if constexpr (EightBit) {
      const uint4 encoded = encode_w4a8(run, scale);
      for_each_copy(at, [&](Place to) { store_w4a8(out, to, encoded); });
    } else if (Row::kGeneral && form == OperandForm::kSplit) {
      SplitWriter{{}, out}.write(at, run, 1);
    } else {
      const Run values = row.sixteen_bit(run, scale);
      const bool paired = form == OperandForm::kPaired;
      const SixteenBitRun packed = paired ? in_paired_order(out.type, values) : narrow_run(out.type, values);
      const auto& words = packed.words;
      for_each_copy(at, [&](Place to) {
        auto* chunks =
            reinterpret_cast<uint4*>(SixteenBitRun::address(out, to)) - (paired ? lane_index() % 2 : 0);
        if (columns_from(out, to) <= 0) return;
        chunks[0] = {words[0], words[1], words[2], words[3]};
        chunks[paired ? 2 : 1] = {words[4], words[5], words[6], words[7]};
      });
    }
  }

  template <class Body>
  FOURGE_DEVICE void for_each_copy(Place at, const Body& body) const {
#pragma unroll 1
    for (int copy = 0; copy < copies; ++copy) {
      at.row = __shfl_sync(kAllLanes, own_target, copy);
      if (at.row >= 0) body(at);
    }
  }
};

struct Job {
  Sort sort;
  ExpertInput input;
  OperandForm form;
  fourge_tensor operand;
  bool scatters;
  uint32_t lookahead;  // rows
};

template <bool EightBit, class Row>
FOURGE_DEVICE void prepare_row(const Job& job, int index, BlockReducer& reducer) {
  const ExpertInput& input = job.input;
  int pair = 0;
  int expert = 0;
  int source = index;
  const bool shared = is_shared_by_slots(input);
  const int copies = shared && job.scatters ? top_k(input.routing) : 1;
  const int target =
      job.scatters ? job.sort.groups.places[index * copies + min(lane_index(), copies - 1)] : index;
  if (Row::kGeneral && !shared) {
    pair = input.x_rows == RowsBy::kPlace ? job.sort.groups.pairs[index] : index;
    expert = pair < 0 ? FOURGE_NO_EXPERT : expert_of(input.routing, pair, job.sort.experts);
    if (expert < 0) return;
    if (input.x_rows == RowsBy::kToken) source = static_cast<uint32_t>(pair) / top_k(input.routing);
  }
  const Row row(input, source, pair, expert);
  write_row(row, OperandWriter<EightBit, Row>{row, job.operand, job.form, target, copies},
            {0, index, static_cast<int>(threadIdx.x) * kRun}, static_cast<int>(input.x.columns), reducer);
}

template <bool EightBit, class Row>
__global__ void __launch_bounds__(kMostThreads) dispatch_kernel(const __grid_constant__ Job job) {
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
  prepare_row<EightBit, Row>(job, static_cast<int>(index), reducer);
}

}  // namespace

void dispatch(const Queue& queue, const Dispatch& job) {
  constexpr int kPairsPerBlock = 256;
  constexpr int kMostSortingBlocks = 32;
  const ExpertInput& input = job.input;
  const int pairs = pair_count(input.routing);
  const int sorting_blocks = job.sorts ? smaller(ceil_div(pairs, kPairsPerBlock), kMostSortingBlocks) : 0;
  const int rows = job.form == OperandForm::kAsGiven ? 0 : row_count(input);
  const int threads = larger(threads_for_rows(queue.device(), rows, input.x.columns, kMostThreads),
                             !job.sorts                  ? 0
                             : rows == 0 && pairs > 4096 ? kMostThreads
                                                         : 256);
  const Sort sort{input.routing, job.groups, job.expert_counts, static_cast<int>(input.experts.w.batches),
                  sorting_blocks};
  const bool eight_bit = job.form == OperandForm::kW4a8;
  const auto kernel = rows == 0 || can_copy(input)
                          ? (eight_bit ? dispatch_kernel<true, ReadyRow> : dispatch_kernel<false, ReadyRow>)
                          : (eight_bit ? dispatch_kernel<true, InputRow> : dispatch_kernel<false, InputRow>);
  queue.launch(kernel, {dim3(sorting_blocks + rows), threads},
               {sort, input, job.form, job.operand, job.scatters, lookahead_rows(input.x.columns)});
}

}  // namespace fourge::gpu
