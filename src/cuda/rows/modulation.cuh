// Everything that a norm does after normalising, folded into one factor and one offset a column.
#pragma once

#include <numeric>

#include "cuda/rows/codecs.cuh"

namespace fourge::gpu {

struct Affine {
  Run factor, offset;
};

class Modulation {
 public:
  // In this order the terms give ((n x weight + bias) x (1 + scales) + shifts) x smooth.
  explicit Modulation(const fourge_norm_args& args)
      : rows_(args.x.rows), columns_(args.x.columns), group_rows_(args.x.rows) {
    add(args.x, args.scale, Role::kScale);
    add(args.x, args.scale_table, Role::kScale);
    add(args.x, args.bias, Role::kBias);
    add(args.x, args.weight, Role::kWeight);
    add(args.x, args.shift, Role::kShift);
    add(args.x, args.shift_table, Role::kShift);
    add(args.x, args.smooth, Role::kSmooth);
  }

  // Each so many adjacent rows share their Affine.
  [[nodiscard]] int64_t group_rows() const { return group_rows_; }

  // The terms are read one after another, so they had better not each come from memory.
  FOURGE_DEVICE void prefetch(Place at) const {
    for (int i = warp_index(); i < count_; i += blockDim.x / kWarp) {
      if (lane_index() == 0) prefetch_row(terms_[i].tensor, place_in(terms_[i], at));
    }
  }

  [[nodiscard]] FOURGE_DEVICE Affine affine(Place at) const {
    Affine affine{};
    auto& [factor, offset] = affine;
#pragma unroll
    for (float& value : factor.values) value = 1;
#pragma unroll 1
    for (int i = 0; i < count_; ++i) {
      const Role role = terms_[i].role;
      Run values = load(terms_[i].tensor, place_in(terms_[i], at));
      if (role == Role::kScale) factor += values;
      if (role == Role::kBias) values *= factor;
      if (role == Role::kBias || role == Role::kShift) offset += values;
      if (role == Role::kWeight || role == Role::kSmooth) factor *= values;
      if (role == Role::kSmooth) offset *= values;
    }
    factor.zero_from(columns_ - at.column);  // writers take zeros past the row's end
    return affine;
  }

 private:
  enum class Role { kScale, kBias, kWeight, kShift, kSmooth };

  struct Term {
    fourge_tensor tensor;
    Role role;
    uint32_t repeats;  // rows of x to each of its own
  };

  void add(const fourge_tensor& x, const fourge_tensor& tensor, Role role) {
    if (tensor.type == FOURGE_NONE) return;
    const int64_t repeats = x.batches * x.rows / (tensor.batches * tensor.rows);
    terms_[count_++] = {tensor, role, static_cast<uint32_t>(repeats)};
    group_rows_ = std::gcd(group_rows_, repeats);
  }

  // As broadcast_place(), with the divisions that the usual shapes do not need left out.
  [[nodiscard]] FOURGE_DEVICE Place place_in(const Term& term, Place at) const {
    const uint32_t row = at.batch * rows_ + at.row;
    if (row < term.repeats) return {0, 0, at.column};
    const uint32_t index = term.repeats == 1 ? row : row / term.repeats;
    const uint32_t rows = term.tensor.rows;
    const uint32_t batch = index < rows ? 0 : index / rows;
    return {static_cast<int>(batch), static_cast<int>(index - batch * rows), at.column};
  }

  static FOURGE_DEVICE Run load(const fourge_tensor& t, Place at) {
    if (!is_fp8(t.type)) return load_run(t, at);
    Run run = decode_eight_bit(t.type, EightBitRun::load(t, at));
    run *= global_scale(t, at.batch, at.row);
    return run;
  }

  Term terms_[7]{};
  int count_ = 0;
  uint32_t rows_;
  int columns_;
  int64_t group_rows_;
};

}  // namespace fourge::gpu
