#include "cuda/moe/input.hpp"

namespace fourge::gpu {
namespace {

bool rounds(const MoeCall& call, const fourge_tensor& x) {
  return call.precision == FOURGE_PRECISION_W4A4 && is_plain(x.type);
}

}  // namespace

ExpertInput first_input(const MoeCall& call) {
  ExpertInput input{
      call.x, {}, FOURGE_IDENTITY, RowsBy::kToken, call.up, call.routing, rounds(call, call.x), false, false};
  input.weighs = input.rounds && call.weights_on_input != 0;
  return input;
}

ExpertInput second_input(const MoeCall& call, Family family, void* hidden) {
  ExpertInput input{call.x,       call.multiplier, call.activation, RowsBy::kPair, call.down,
                    call.routing, false,           false,           false};
  if (call.is_down_only()) {
    input.scaled = !is_plain(call.x.type) && call.down.input_scale != nullptr;
    // Batches that follow on from each other are one matrix, which kernels can copy as it is.
    fourge_tensor& x = input.x;
    if (x.type == FOURGE_W4A8 || (is_plain(x.type) && x.batch_stride == x.rows * x.row_stride))
      x.rows *= x.batches, x.batches = 1;
  } else {
    input.x = pair_rows(call, call.hidden_type(), call.down.w.columns, hidden);
    input.x_rows = family == Family::kPairs ? RowsBy::kPair : RowsBy::kPlace;
  }
  input.rounds = rounds(call, input.x);
  return input;
}

fourge_tensor pair_rows(const MoeCall& call, fourge_type type, int64_t columns, void* data) {
  constexpr int kRun = 16;
  const int64_t rows = pair_count(call.routing);
  const int64_t stride = round_up(columns, kRun);
  return {type, 0, 1, rows, columns, data, rows * stride, stride, 1, nullptr, nullptr, FOURGE_PER_TENSOR};
}

}  // namespace fourge::gpu
