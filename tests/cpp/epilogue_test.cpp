// What `linear` does with its sums: gates, residuals, amax and quantized outputs.
#include <algorithm>

#include "support.hpp"

namespace {

class Epilogue : public KernelTest {
 protected:
  // Z must have the bits of the ungated product, and the result must follow from Z.
  static void check_gate(const Tensor& w, int tokens, int interleave, bool up_first) {
    SCOPED_TRACE(testing::Message() << "N " << w.rows << ", interleave " << interleave << ", type "
                                    << w.type);
    const Tensor x = gaussian(FOURGE_BF16, {tokens, w.columns, w.batches});
    const Tensor bias = gaussian(FOURGE_FP32, {1, w.rows, w.batches});
    const Tensor ungated(FOURGE_FP32, {tokens, w.rows, w.batches});
    fourge_linear_args args = args_for(x, w, ungated);
    args.bias = bias;
    args.alpha = 0.75F;
    run_linear(args);

    const Shape shape{tokens, w.rows / 2, w.batches};
    const Tensor z(FOURGE_FP32, {tokens, w.rows, w.batches}, Layout::kColumnMajor);
    const Tensor out(FOURGE_FP32, shape, Layout::kSpread);
    args.out.tensor = out;
    args.preactivation = z;
    args.activation = FOURGE_SILU;
    args.gate = {1, interleave, up_first ? 1 : 0, 2, 1.75F, 1};
    run_linear(args);
    EXPECT_EQ(z.values(), ungated.values());

    const std::vector<double> sums = z.values();
    const Tensor expected(FOURGE_FP32, shape);
    expected.fill([&](int64_t token, int64_t column) {
      return reference::gated(args.gate, FOURGE_SILU, std::span(sums).subspan(token * w.rows, w.rows),
                              column);
    });
    EXPECT_LT(relative_error(out.values(), expected.values()), 1e-6);
  }
};

INSTANTIATE_TEST_SUITE_P(Cpu, Epilogue, KernelTest::all(), KernelTest::name);

TEST_P(Epilogue, GatesEveryInterleave) {
  for (const int interleave : {1, 2, 4, 8, 16, 32, 64}) {
    for (const int runs : {1, 3, 5}) {
      const Tensor w = random_weights(kNvfp4, {2L * interleave * runs, 48, 2});
      check_gate(w, 3, interleave, runs == 3);
    }
  }
  check_gate(random_weights(kNvfp4, {150, 48}), 150, 1, false);
}

TEST_P(Epilogue, GatesHalvesThatStartAtAnyRow) {
  for (const int half : {1, 19, 32, 123, 160}) {
    const Shape shape{2L * half, 160, 2};
    check_gate(random_weights(kNvfp4, shape), 2, 0, false);
    check_gate(random_weights(kMxfp4, shape), 19, 0, true);
    check_gate(quantized(gaussian(FOURGE_FP32, shape), kMxfp8, FOURGE_PER_ROW), 2, 0, false);
  }
}

TEST_P(Epilogue, AddsAGatedResidualInPlace) {
  const Tensor x = gaussian(FOURGE_BF16, {6, 64, 2});
  const Tensor w = random_weights(kNvfp4, {45, 64, 2});
  const Tensor sums = product(x, w);
  for (const int gate_rows : {1, 4, 12}) {
    const Tensor gate = gaussian(FOURGE_BF16, {gate_rows, 45}, Layout::kSpread);
    const Tensor out = gaussian(FOURGE_FP32, {6, 45, 2});
    const Tensor expected(FOURGE_FP32, {6, 45, 2});
    expected.fill([&](int64_t token, int64_t n) {
      return out.at(token, n) + gate.at(token / (12 / gate_rows), n) * sums.at(token, n);
    });
    fourge_linear_args args = args_for(x, w, out);
    args.residual = out;
    args.residual_gate = gate;
    run_linear(args);
    EXPECT_LT(relative_error(out.values(), expected.values()), 1e-6);
  }
}

TEST_P(Epilogue, RaisesAmaxButNeverLowersIt) {
  const Tensor x = gaussian(FOURGE_FP32, {20, 512});
  const Tensor w = random_weights(kNvfp4, {333, 512});
  const Tensor rounded(FOURGE_BF16, {20, 333});
  const auto amax_from = [&](float amax) {
    fourge_linear_args args = args_for(x, w, rounded);
    args.amax = &amax;
    run_linear(args);
    return amax;
  };
  double largest = 0;
  for (const double value : product(x, w).values()) largest = std::max(largest, std::abs(value));
  EXPECT_EQ(amax_from(0), largest);
  EXPECT_EQ(amax_from(-INFINITY), largest);
  EXPECT_EQ(amax_from(1e9F), 1e9F);
  EXPECT_TRUE(std::isnan(amax_from(NAN)));
  x.set(3, 5, NAN);
  EXPECT_TRUE(std::isnan(amax_from(1e9F)));
}

TEST_P(Epilogue, QuantizesAsTheQuantizerDoes) {
  for (const Shape shape : {Shape{1, 80}, Shape{147, 96}, Shape{11, 35, 2}}) {
    for (const int gated : {0, 1}) {
      const Tensor x = gaussian(FOURGE_FP32, {shape.rows, 32, shape.batches});
      const Tensor w = random_weights(kNvfp4, {shape.columns * (1 + gated), 32, shape.batches});
      const Tensor plain(gated == 0 ? FOURGE_BF16 : FOURGE_FP16, shape);
      fourge_linear_args args = args_for(x, w, plain);
      args.activation = FOURGE_GELU_TANH;
      args.gate.enabled = gated;
      run_linear(args);
      expect_staged_bytes(plain, [&](const fourge_output& out) {
        args.out = out;
        run_linear(args);
      });
    }
  }
}

}  // namespace
