// `linear` against the fp64 reference, on random operands.
#include <algorithm>
#include <cstdlib>

#include "support.hpp"

namespace {

class Linear : public KernelTest {
 protected:
  // Each output is measured against |x| |w| / sqrt(K), so that no wrong edge hides in a sum. Errors
  // are near normal, so among this many some reach several times their root mean square.
  static void check(const Tensor& x, const Tensor& w) {
    const std::vector<double> found = product(x, w).values();
    const std::vector<double> expected = expected_product(x, w);
    const std::vector<double> token_sizes = row_rms(x);
    const std::vector<double> weight_sizes = row_rms(w);
    for (int64_t i = 0; i < std::ssize(found); ++i) {
      const int64_t token = i / w.rows;
      const double typical =
          token_sizes[token] * weight_sizes[token / x.rows * w.rows + i % w.rows] * std::sqrt(x.columns);
      ASSERT_NEAR(found[i], expected[i], std::min(4 * bound(), loosest()) * typical)
          << "token " << token << ", row " << i % w.rows << " of M " << x.rows << ", N " << w.rows << ", K "
          << x.columns;
    }
    if (found.size() >= 64) {
      EXPECT_LT(relative_error(found, expected), bound());
    }
  }

 private:
  static double loosest() { return precision() == FOURGE_PRECISION_W4A8 ? 0.07 : 1e-4; }

  static std::vector<double> row_rms(const Tensor& t) {
    const std::vector<double> values = t.values();
    std::vector<double> sizes(t.all_rows());
    for (int64_t i = 0; i < std::ssize(values); ++i) sizes[i / t.columns] += values[i] * values[i];
    for (double& size : sizes) size = std::sqrt(size / static_cast<double>(t.columns));
    return sizes;
  }
};

INSTANTIATE_TEST_SUITE_P(Cpu, Linear, KernelTest::all(), KernelTest::name);

TEST_P(Linear, TakesAnyNumberOfTokens) {
  const Tensor w = random_weights(kNvfp4, {70, 144});
  for (const int m : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 17, 40, 129, 144, 145, 289}) {
    check(gaussian(FOURGE_FP32, {m, 144}), w);
  }
}

TEST_P(Linear, TakesAnyNumberOfRows) {
  for (const int n : {1, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 127, 130, 160, 464}) {
    for (const int m : {1, 17}) check(gaussian(FOURGE_BF16, {m, 80}), random_weights(kNvfp4, {n, 80}));
  }
}

TEST_P(Linear, TakesAnyWholeBlocksOfEveryFormat) {
  for (const Format format : {kNvfp4, kMxfp4, kMxfp4By16}) {
    for (const int blocks : {1, 2, 3, 4, 5, 7, 8, 9, 29, 32, 33, 90, 180}) {
      const int k = blocks * format.block;
      const Tensor w = random_weights(format, {37, k});
      for (const int m : {2, 11}) check(gaussian(FOURGE_FP16, {m, k}), w);
    }
  }
}

TEST_P(Linear, MultipliesEachBatchByItsOwnMatrixAndScales) {
  for (const fourge_scope scope : {FOURGE_PER_TENSOR, FOURGE_PER_BATCH, FOURGE_PER_ROW}) {
    for (const int m : {3, 13}) {
      check(gaussian(FOURGE_BF16, {m, 96, 3}), random_weights(kNvfp4, {130, 96, 3}, scope));
    }
  }
}

TEST_P(Linear, ReadsUnalignedCodesAndScales) {
  const Tensor x = gaussian(FOURGE_FP32, {9, 272});
  const Tensor w = random_weights(kNvfp4, {40, 272});
  const auto misaligned = [](const Buffer& source) {
    Buffer moved(source.bytes().size() + 1, 64);
    std::copy_n(source.data(), source.bytes().size(), moved.data() + 1);
    return moved;
  };
  Tensor moved = w;
  moved.storage = misaligned(w.storage);
  moved.scale_storage = misaligned(w.scale_storage);
  moved.data = moved.storage.data() + 1;
  moved.scales = moved.scale_storage.data() + 1;
  EXPECT_EQ(product(x, moved).values(), product(x, w).values());
}

TEST_P(Linear, RoundsOnceToAnyOutputTypeAndStrides) {
  const Tensor w = random_weights(kMxfp4, {45, 320, 2});
  for (const fourge_type type : {FOURGE_BF16, FOURGE_FP16, FOURGE_FP32}) {
    const Tensor dense = product(gaussian(type, {7, 320, 2}), w);
    for (const Layout layout : {Layout::kDense, Layout::kColumnMajor, Layout::kSpread}) {
      const Tensor expected(type, {7, 45, 2}, layout);
      expected.fill([&](int64_t row, int64_t column) { return dense.at(row, column); });
      const Tensor out(type, {7, 45, 2}, layout);
      run_linear(args_for(gaussian(type, {7, 320, 2}, layout), w, out));
      EXPECT_EQ(out.storage.copy(), expected.storage.copy());  // the gaps too
    }
  }
}

TEST_P(Linear, AppliesAlphaBiasAndActivation) {
  const Tensor x = gaussian(FOURGE_BF16, {10, 128, 2});
  const Tensor w = random_weights(kNvfp4, {75, 128, 2});
  const Tensor sums = product(x, w);
  for (const Tensor& bias :
       {gaussian(FOURGE_FP16, {1, 75}), gaussian(FOURGE_FP32, {1, 75, 2}, Layout::kSpread)}) {
    for (const fourge_activation activation :
         {FOURGE_IDENTITY, FOURGE_GELU_TANH, FOURGE_GELU, FOURGE_SILU, FOURGE_RELU, FOURGE_RELU2}) {
      const Tensor out(FOURGE_FP32, {10, 75, 2});
      fourge_linear_args args = args_for(x, w, out);
      args.bias = bias;
      args.alpha = -1.5F;
      args.activation = activation;
      run_linear(args);
      const Tensor expected(FOURGE_FP32, {10, 75, 2});
      expected.fill([&](int64_t token, int64_t n) {
        return reference::activate(activation,
                                   -1.5 * sums.at(token, n) + bias.at(token / 10 % bias.batches, n));
      });
      EXPECT_LT(relative_error(out.values(), expected.values()), 1e-6) << "activation " << activation;
    }
  }
}

TEST_P(Linear, MultipliesQuantizedTokensAsTheyStand) {
  const Tensor w = random_weights(kNvfp4, {70, 352, 2});
  for (const Format format : kAllFormats) {
    for (const int m : {1, 19}) {
      const Tensor x = quantized(gaussian(FOURGE_FP32, {m, 352, 2}), format, FOURGE_PER_ROW);
      EXPECT_LT(relative_error(product(x, w).values(), exact_product(x, w)), 1e-6) << "type " << format.type;
    }
  }
}

TEST_P(Linear, MultipliesPlainAndEightBitWeightsExactly) {
  for (const Layout layout : {Layout::kDense, Layout::kColumnMajor, Layout::kSpread}) {
    for (const int k : {1, 37, 352}) {
      std::vector<Tensor> weights;
      for (const fourge_type type : {FOURGE_BF16, FOURGE_FP16, FOURGE_FP32}) {
        weights.push_back(gaussian(type, {37, k, 2}, layout));
      }
      for (const Format format : kEightBitFormats) {
        if (k % std::max(format.block, 1) != 0) continue;
        weights.push_back(quantized(weights.front(), format, FOURGE_PER_ROW, 0, layout));
      }
      for (const int m : {2, 11}) {
        const Tensor x = gaussian(FOURGE_FP32, {m, k, 2}, layout);
        for (const Tensor& w : weights) {
          EXPECT_LT(relative_error(product(x, w).values(), exact_product(x, w)), 1e-6)
              << "type " << w.type << ", K " << k;
        }
      }
    }
  }
}

TEST_P(Linear, SmoothsTokensOfAnyWidth) {
  for (const int k : {80, 16384 + 272}) {
    const Tensor x = gaussian(FOURGE_FP32, {2, k});
    const Tensor smooth = gaussian(FOURGE_FP32, {1, k});
    const Tensor w = random_weights(kNvfp4, {32, k});
    const Tensor out(FOURGE_FP32, {2, 32});
    fourge_linear_args args = args_for(x, w, out);
    args.smooth = smooth;
    run_linear(args);
    x.fill([&](int64_t row, int64_t column) { return x.at(row, column) * smooth.at(0, column); });
    EXPECT_LT(relative_error(out.values(), expected_product(x, w)), bound());
  }
}

TEST_P(Linear, UsesInputScaleOnlyInW4a4AndOnlyIfNotZero) {
  const Tensor x = gaussian(FOURGE_FP32, {5, 96});
  const Tensor out(FOURGE_FP32, {5, 64});
  for (const Format format : {kNvfp4, kMxfp4}) {
    const Tensor w = random_weights(format, {64, 96});
    for (const float input_scale : {0.0F, 0.0007F, 0.3F}) {
      fourge_linear_args args = args_for(x, w, out);
      args.input_scale = &input_scale;
      run_linear(args);
      EXPECT_LT(relative_error(out.values(), expected_product(x, w, input_scale)), bound());
    }
  }
}

TEST_P(Linear, KeepsItsBoundWithOutlierChannels) {
  const Tensor x = gaussian(FOURGE_FP32, {64, 1024});
  x.fill([&](int64_t row, int64_t column) { return x.at(row, column) * (column % 128 == 5 ? 50 : 1); });
  const Tensor w = random_weights(kNvfp4, {64, 1024});
  EXPECT_LT(relative_error(product(x, w).values(), expected_product(x, w)), bound());
}

TEST_P(Linear, KeepsTokensApart) {
  for (const int m : {3, 20}) {
    const Tensor x = gaussian(FOURGE_FP32, {m, 160});
    const Tensor w = random_weights(kNvfp4, {64, 160});
    std::vector<double> before = product(x, w).values();
    x.set(m - 1, 9, 1e30);
    std::vector<double> after = product(x, w).values();
    before.resize(before.size() - 64);
    after.resize(before.size());
    EXPECT_EQ(after, before);
  }
}

TEST(Configs, EndWithPortableAndDefaultToTheBestAllowed) {
  const std::vector<std::string> configs = cpu_configs();
  ASSERT_EQ(configs.back(), "portable");
  const char* cap = std::getenv("FOURGE_CPU");  // NOLINT(concurrency-mt-unsafe): nothing sets it
  const bool capped = cap != nullptr && std::count(configs.begin(), configs.end(), cap) > 0;

  fourge_linear_args args =
      linear_args(Tensor(FOURGE_FP32, {1, 16}), Tensor(kNvfp4, {1, 16}), Tensor(FOURGE_FP32, {1, 1}));
  fourge_plan plan{};
  EXPECT_OK(fourge_linear_plan(&kCpu, &args, &plan));  // the memory is gone, and a plan must not read it
  EXPECT_EQ(plan.kernel, capped ? cap : configs.front());
  for (const std::string& config : configs) {
    args.config = config.c_str();
    EXPECT_OK(fourge_linear_plan(&kCpu, &args, &plan));
    EXPECT_EQ(plan.kernel, config);
  }
}

}  // namespace
