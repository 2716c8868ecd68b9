// The tail of the products whose tiles hold adjacent columns: from Z to the output, a run at a time.
#pragma once

#include "cuda/rows/codecs.cuh"
#include "format/gate.hpp"

namespace fourge::gpu {

// Turns `run` from Z into results for the result's columns from `at`. With a gate, `run` and `up` hold Z
// for those columns' gate_rows(), and go to the preactivation if the place is `valid`; without one,
// `up` is not read.
FOURGE_DEVICE void activate_run(const Product& product, Place at, Run& run, const Run& up, bool valid) {
  const fourge_gate& gate = product.gate;
  if (gate.enabled != 0) {
    if (product.preactivation.type != FOURGE_NONE && valid) {
      const GateRows rows = gate_rows(gate, product.w.rows, at.column);
      const int count = columns_from(product.out.tensor, at);
      store_run(product.preactivation, {at.batch, at.row, static_cast<int>(rows.gate)}, run, count,
                gate.interleave);
      store_run(product.preactivation, {at.batch, at.row, static_cast<int>(rows.up)}, up, count,
                gate.interleave);
    }
#pragma unroll
    for (float& value : run.values) value = smaller(value, gate.clamp);
  }
  const auto activate = [&](auto function) {
#pragma unroll
    for (float& value : run.values) value = function(value);
  };
  with_activation(product.activation, activate, gate.alpha);
  if (gate.enabled == 0) return;
    // The activation is already done, so that its code is there once, with or without a gate.
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    run[i] = apply_gate(
        gate, [&](float) { return run[i]; }, 0, up[i]);
}

// To a quantized output whose global scale is known. Whole warps call it, as they do store_quantized().
FOURGE_DEVICE void store_quantized_result(const fourge_output& out, Place at, Run& run, bool inside) {
  const fourge_tensor& t = out.tensor;
  float global = 1;
  if (inside && out.global_scale_given != 0) global = global_scale(t, at.batch, at.row);
  if (inside && out.global_scale_given == 0) store_row_scale(t, at, global);
  round_run(out.rounding, run);
  store_quantized(t.type, t, at, run, global, inside);
}

// Adds the residual, follows amax, and writes any output whose global scale is known. Whole warps
// call it.
class Finisher {
 public:
  FOURGE_DEVICE explicit Finisher(const Product& product) : product_(product) {}

  // `run` holds activated results, and is spent. Lanes 2i and 2i + 1 hold the halves of an aligned 32
  // columns of one token. A place that is not `valid`, or is past the last column, touches no memory.
  FOURGE_DEVICE void store(Place at, Run& run, bool valid) {
    const fourge_output& out = product_.out;
    const fourge_tensor& t = out.tensor;
    const bool inside = valid && columns_from(t, at) > 0;
    if (inside && product_.residual.type != FOURGE_NONE) {
      const fourge_tensor& gate = product_.residual_gate;
      if (gate.type != FOURGE_NONE) run *= load_run(gate, broadcast_place(gate, t, at));
      run += load_run(product_.residual, at);
    }
    if (inside && product_.amax != nullptr) {
      run.zero_from(columns_from(t, at));
      peak_ = max(peak_, run.peak());
    }
    if (!is_plain(t.type)) return store_quantized_result(out, at, run, inside);
    if (inside) store_run(t, at, run);
  }

  FOURGE_DEVICE void end() const {
    if (product_.amax == nullptr) return;
    // As signed integers, magnitudes keep their order and lie above any negative start.
    const int peak = static_cast<int>(__reduce_max_sync(kAllLanes, peak_));
    if (lane_index() == 0) atomicMax(reinterpret_cast<int*>(product_.amax), peak);
  }

 private:
  const Product& product_;
  uint32_t peak_ = 0;
};

}  // namespace fourge::gpu
