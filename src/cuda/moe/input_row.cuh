// One row of an ExpertInput, a run at a time. Whole warps call it, as they do a Writer.
#pragma once

#include "cuda/moe/input.hpp"
#include "cuda/rows/writers.cuh"
#include "format/activation.hpp"

namespace fourge::gpu {

class InputRow {
 public:
  static constexpr bool kGeneral = true;

  // `row` counts through all of x's batches. A row that is shared by slots takes any pair and expert.
  FOURGE_DEVICE InputRow(const ExpertInput& input, int row, int pair, int expert)
      : input_(input),
        row_(flat_row(input.x, row)),
        index_(row),
        weight_(input.weighs ? routing_weight(input.routing, pair) : 1),
        input_scale_(input_scale_of(input.experts, expert)) {}

  // Only the place's column counts.
  [[nodiscard]] FOURGE_DEVICE Run load(Place place) const {
    const fourge_tensor& x = input_.x;
    const Place at{static_cast<int>(row_.batch), static_cast<int>(row_.row), place.column};
    if (!is_plain(x.type)) return QuantizedRun::load(x, at).decode(x.type);
    Run run = load_run(x, at);
    if (input_.multiplier.type != FOURGE_NONE) {
      const RowIndex own = flat_row(input_.multiplier, index_);
      const Run multiplier =
          load_run(input_.multiplier, {static_cast<int>(own.batch), static_cast<int>(own.row), at.column});
      with_activation(input_.activation, [&](auto function) {
#pragma unroll
        for (float& value : run.values) value = function(value);
      });
      run *= multiplier;
    } else if (input_.weighs && columns_from(x, at) > 0) {
      run *= weight_;
    } else {
      return run;
    }
    round_run(x.type, run);
    return run;
  }

  [[nodiscard]] FOURGE_DEVICE bool needs_peak() const {
    return input_.rounds && input_.experts.w.type == FOURGE_NVFP4 && given_scale() == 0;
  }

  // What multiplies the values that sixteen_bit() gives.
  [[nodiscard]] FOURGE_DEVICE float scale(uint32_t finite_peak) const {
    if (input_.rounds) {
      return input_.experts.w.type == FOURGE_NVFP4 ? token_scale<Nvfp4>(input_scale_, float_of(finite_peak))
                                                   : token_scale<Mxfp4>(input_scale_, 0);
    }
    const float own = is_plain(input_.x.type) ? 1 : global_scale(input_.x, row_.batch, row_.row);
    return input_.scaled && given_scale() != 0 ? own * given_scale() : own;
  }

  [[nodiscard]] FOURGE_DEVICE Run sixteen_bit(const Run& run, float scale) const {
    return input_.rounds ? round_to_fp4(input_.experts.w.type, input_.experts.w.block, run, scale) : run;
  }

 private:
  [[nodiscard]] FOURGE_DEVICE float given_scale() const {
    return input_scale_ == nullptr ? 0 : *input_scale_;
  }

  const ExpertInput& input_;
  RowIndex row_;
  int index_;
  float weight_;
  const float* input_scale_;
};

// An InputRow for the usual input, one that can_copy(). It has a small part of the instructions.
class ReadyRow {
 public:
  static constexpr bool kGeneral = false;

  FOURGE_DEVICE ReadyRow(const ExpertInput& input, int row, int /*pair*/, int /*expert*/)
      : x_(input.x), row_(row) {}

  [[nodiscard]] FOURGE_DEVICE Run load(Place place) const {
    if (columns_from(x_, place) <= 0) return {};
    return widen(x_.type, SixteenBitRun::load_aligned(SixteenBitRun::address(x_, {0, row_, place.column})));
  }

  [[nodiscard]] FOURGE_DEVICE bool needs_peak() const { return false; }
  [[nodiscard]] FOURGE_DEVICE float scale(uint32_t /*finite_peak*/) const { return 1; }
  [[nodiscard]] FOURGE_DEVICE Run sixteen_bit(const Run& run, float /*scale*/) const { return run; }

 private:
  const fourge_tensor& x_;
  int row_;
};

}  // namespace fourge::gpu
