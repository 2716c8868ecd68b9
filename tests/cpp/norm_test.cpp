// The norms against fp64, and their quantized outputs against the quantizer.
#include "support.hpp"

namespace {

// The last is wider than the rows that the kernel keeps on its stack.
constexpr std::array kWidths = {7, 288, 16384 + 352};

class Norm : public testing::TestWithParam<fourge_norm_kind> {
 protected:
  static fourge_norm_args args_for(const Tensor& x, const Tensor& out) {
    fourge_norm_args args = fourge_norm_defaults(GetParam());
    args.x = x;
    args.out.tensor = out;
    return args;
  }

  static Tensor normalized(const Tensor& x) {
    Tensor result(FOURGE_FP32, {x.rows, x.columns, x.batches});
    const auto width = static_cast<double>(x.columns);
    for (int64_t row = 0; row < x.all_rows(); ++row) {
      double mean = 0;
      double variance = fourge_norm_defaults(GetParam()).eps;
      for (int64_t i = 0; i < x.columns && GetParam() == FOURGE_LAYER_NORM; ++i) mean += x.at(row, i) / width;
      for (int64_t i = 0; i < x.columns; ++i) variance += std::pow(x.at(row, i) - mean, 2) / width;
      for (int64_t i = 0; i < x.columns; ++i) result.set(row, i, (x.at(row, i) - mean) / std::sqrt(variance));
    }
    return result;
  }
};

INSTANTIATE_TEST_SUITE_P(Cpu, Norm, testing::Values(FOURGE_LAYER_NORM, FOURGE_RMS_NORM),
                         [](const auto& info) { return info.param == FOURGE_LAYER_NORM ? "layer" : "rms"; });

TEST_P(Norm, StaysAccurateWhenTheMeanIsLarge) {
  for (const int width : kWidths) {
    for (const double mean : {0.0, 1e5}) {
      const Tensor x = gaussian(FOURGE_FP32, {3, width});
      x.fill([&](int64_t row, int64_t column) { return x.at(row, column) + mean; });
      const Tensor expected = normalized(x);
      const fourge_norm_args args = args_for(x, x);
      EXPECT_OK(fourge_norm(&kCpu, &args));
      EXPECT_LT(relative_error(x.values(), expected.values()), 1e-6)
          << "width " << width << ", mean " << mean;
    }
  }
}

TEST(LayerNorm, TurnsEqualValuesIntoZeros) {
  for (const double value : {0.1, 123456.7, 3.3e20}) {
    const Tensor x = constant(FOURGE_FP32, {1, 3001}, value);
    fourge_norm_args args = fourge_norm_defaults(FOURGE_LAYER_NORM);
    args.x = args.out.tensor = x;
    EXPECT_OK(fourge_norm(&kCpu, &args));
    EXPECT_EQ(x.values(), std::vector<double>(3001, 0)) << value;
  }
}

TEST_P(Norm, AppliesEveryOperand) {
  const Tensor x = gaussian(FOURGE_FP16, {4, 300, 3}, Layout::kColumnMajor);
  const Tensor weight = gaussian(FOURGE_BF16, {1, 300});
  const Tensor bias = gaussian(FOURGE_FP32, {1, 300});
  const Tensor smooth = gaussian(FOURGE_FP16, {1, 300}, Layout::kSpread);
  const Tensor scale = quantized(gaussian(FOURGE_FP32, {3, 300}), kFp8, FOURGE_PER_ROW);
  const Tensor scale_table = gaussian(FOURGE_FP32, {2, 300});
  const Tensor shift_table = gaussian(FOURGE_FP32, {6, 300, 2});
  const Tensor out(FOURGE_FP32, {4, 300, 3}, Layout::kSpread);
  fourge_norm_args args = args_for(x, out);
  args.weight = weight;
  args.bias = bias;
  args.smooth = smooth;
  args.scale = scale;
  args.scale_table = scale_table;
  args.shift_table = shift_table;
  EXPECT_OK(fourge_norm(&kCpu, &args));
  const Tensor expected = normalized(x);
  expected.fill([&](int64_t row, int64_t i) {
    const double affine = expected.at(row, i) * weight.at(0, i) + bias.at(0, i);
    return (affine * (1 + scale.at(row / 4, i) + scale_table.at(row / 6, i)) + shift_table.at(row, i)) *
           smooth.at(0, i);
  });
  EXPECT_LT(relative_error(out.values(), expected.values()), 1e-6);
}

TEST_P(Norm, NormalizesTheRoundedSumWhereverItGoes) {
  for (const int width : kWidths) {
    for (const int replaced : {0, 1, 2}) {
      const Tensor x = gaussian(FOURGE_BF16, {2, width});
      const Tensor residual = gaussian(FOURGE_BF16, {2, width});
      residual.fill([&](int64_t row, int64_t column) { return 0.3 * x.at(1 - row, column); });
      const Tensor sum(FOURGE_BF16, {2, width});
      sum.fill([&](int64_t row, int64_t column) { return x.at(row, column) + residual.at(row, column); });
      const Tensor out(FOURGE_FP32, {2, width});
      fourge_norm_args args = args_for(x, out);
      args.residual = residual;
      const Tensor& receiver = replaced == 1 ? x : residual;
      if (replaced != 0) args.sum = receiver;
      EXPECT_OK(fourge_norm(&kCpu, &args));
      EXPECT_LT(relative_error(out.values(), normalized(sum).values()), 1e-6);
      EXPECT_EQ(receiver.values() == sum.values(), replaced != 0);
    }
  }
}

TEST_P(Norm, QuantizesAsTheQuantizerDoes) {
  for (const int width : kWidths) {
    const Tensor x = gaussian(FOURGE_BF16, {3, width, 2});
    x.set(1, 2, NAN);
    const Tensor shift = gaussian(FOURGE_BF16, {2, width});
    const Tensor plain(FOURGE_BF16, {3, width, 2});
    fourge_norm_args args = args_for(x, plain);
    args.shift = shift;
    EXPECT_OK(fourge_norm(&kCpu, &args));
    for (int64_t column = 0; column < width; ++column) ASSERT_TRUE(std::isnan(plain.at(1, column)));
    expect_staged_bytes(plain, [&](const fourge_output& out) {
      args.out = out;
      EXPECT_OK(fourge_norm(&kCpu, &args));
    });
  }
}

}  // namespace
