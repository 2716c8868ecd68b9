// Activations in the workspace, in the form and order in which a product reads them.
#pragma once

#include "cpu/kernels/arithmetic.hpp"

namespace fourge::cpu::FOURGE_ISA {

// Where a token comes from: activation(a row of x) * a row of `multiplier` * factor, then rounded.
struct TokenSource {
  const fourge_tensor& x;
  RowIndex row;
  const float* input_scale = nullptr;  // as in fourge_linear_args
  const fourge_tensor* multiplier = nullptr;
  RowIndex multiplier_row{};
  fourge_activation activation = FOURGE_IDENTITY;
  float factor = 1;
  fourge_type rounding = FOURGE_FP32;
};

// Adjacent rows that meet the same matrix of weights.
struct TokenRange {
  int64_t first, count;
};

// A range's tokens lie in groups, of which the last is smaller. A group holds run 0 of each of its
// tokens, then run 1, so the inner loop reads one stream at fixed offsets. A last, partial run ends in
// zeros.
class PackedTokens {
 public:
  // Of args.x, only the type and the shape matter. If it has one batch, that serves every batch of w.
  // `usual_count` is how many tokens a matrix of weights can expect.
  PackedTokens(const fourge_linear_args& args, int64_t usual_count, void* workspace);

  static size_t bytes_for(const fourge_linear_args& args);

  // Whether they are Int8Blocks, for ByteArithmetic.
  [[nodiscard]] bool are_bytes() const { return are_bytes_; }
  // Too few to repay storing expanded weights.
  [[nodiscard]] bool few() const { return few_; }
  [[nodiscard]] int group_size() const { return group_size_; }
  [[nodiscard]] int64_t runs() const { return runs_; }

  // `first` starts a group.
  template <class Token>
  [[nodiscard]] Token* group(int64_t batch, int64_t first) const {
    return static_cast<Token*>(data_) + (batch * batch_rows_ + first) * runs_;
  }

  // What each token's sums must still be multiplied by, from `first` on.
  [[nodiscard]] float* factors(int64_t batch, int64_t first) const {
    return factors_ + batch * batch_rows_ + first;
  }

  void pack(const TokenSource& source, RowIndex to, TokenRange range) const;

 private:
  const fourge_tensor* fp4_format_;  // in w4a4, what a plain x is quantized to
  int64_t batch_rows_;
  int64_t runs_;
  void* data_;
  float* factors_;
  int group_size_ = 0;
  bool are_bytes_;
  bool few_ = false;
};

// Calls body(arithmetic).
template <class Set = Simd, class Body>
FOURGE_INLINE auto with_arithmetic(bool bytes, const Body& body) {
  if constexpr (Set::kHasByteDot) {
    if (bytes) return body(ByteArithmetic<Set>{});
  }
  return body(FloatArithmetic{});
}

}  // namespace fourge::cpu::FOURGE_ISA
