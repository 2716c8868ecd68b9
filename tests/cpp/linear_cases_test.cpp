// `linear` on the inputs that break 4-bit kernels: extreme scales, NaNs, empty and huge shapes.
#include <sys/mman.h>

#include <algorithm>
#include <array>

#include "support.hpp"

namespace {

constexpr uint8_t kOnes = 0x22;
constexpr uint8_t kE4m3One = 0x38;
constexpr uint8_t kE8m0One = 127;
// Few tokens and many take different loops.
constexpr std::array kTokenCounts = {1, 9};

class LinearCase : public KernelTest {
 protected:
  // Every precision holds a constant power of two exactly, or to fp32's rounding.
  static void expect_rows(const Tensor& w, fourge_type type, double x, const std::function<double(int)>& y) {
    for (const int m : kTokenCounts) {
      const Tensor out = product(constant(type, {m, w.columns}, x), w);
      for (int n = 0; n < w.rows; ++n) {
        ASSERT_NEAR(out.at(m - 1, n), y(n), 1e-5 * y(n)) << "row " << n << ", x " << x << ", M " << m;
      }
    }
  }

  static void expect_all(const Tensor& w, fourge_type type, double x, double y) {
    expect_rows(w, type, x, [&](int) { return y; });
  }

  static Tensor with_global(Tensor w, float global) {
    for (int64_t row = 0; row < w.rows; ++row) w.global(row) = global;
    return w;
  }

  // Row n has the scale byte n.
  static Tensor scale_sweep(Format format, int rows) {
    Tensor w = uniform_weights(format, {rows, 64}, kOnes, 0);
    for (int i = 0; i < rows * 64; i += format.block) w.scale(i / 64, i % 64 / format.block) = i / 64;
    return w;
  }
};

INSTANTIATE_TEST_SUITE_P(Cpu, LinearCase, KernelTest::all(), KernelTest::name);

TEST_P(LinearCase, EveryE4m3Scale) {
  expect_rows(scale_sweep(kNvfp4, 0x7F), FOURGE_BF16, 1,
              [](int n) { return 64 * reference::kE4m3.decode(n); });
}

TEST_P(LinearCase, EveryE8m0Scale) {
  expect_rows(scale_sweep(kMxfp4, 255), FOURGE_BF16, 0x1p-7, [](int n) { return reference::e8m0(n) / 2; });
}

TEST_P(LinearCase, EveryCodeInEveryPlace) {
  const Tensor x(FOURGE_FP32, {160, 160});
  x.fill([](int64_t row, int64_t column) { return row == column ? 1 : 0; });
  const Tensor w = random_weights(kNvfp4, {160, 160});
  const Tensor out = product(x, w);
  for (int i = 0; i < 160 * 160; ++i)
    ASSERT_NEAR(out.at(i / 160, i % 160), w.at(i % 160, i / 160), 1e-6) << i;
}

TEST_P(LinearCase, Fp16InputsWithScalesBeyondFp16) {
  expect_all(uniform_weights(kMxfp4, {64, 64}, kOnes, 103), FOURGE_FP16, 1024, 0x1p-8);
  expect_all(uniform_weights(kMxfp4, {64, 64}, kOnes, 143), FOURGE_FP16, 0x1p-10, 4096);
  expect_all(with_global(uniform_weights(kNvfp4, {64, 64}, 0x77, 0x7E), 1.0F / 2688), FOURGE_FP16, 1, 64);
  expect_all(with_global(uniform_weights(kNvfp4, {64, 64}, kOnes, 0x7E), 0x1p-30F), FOURGE_FP16, 1024,
             448 * 0x1p-14);
}

TEST_P(LinearCase, ExtremeFactorsThatCancel) {
  expect_all(with_global(uniform_weights(kNvfp4, {8, 64}, 0x77, 0x7E), 0x1p-126F), FOURGE_FP32, 0x1p126,
             64 * 2688);
  expect_all(with_global(uniform_weights(kNvfp4, {8, 64}, kOnes, 0x01), 0x1p127F), FOURGE_FP32, 0x1p-80,
             0x1p44);
  expect_all(uniform_weights(kMxfp4, {8, 64}, kOnes, 0), FOURGE_FP32, 0x1p127, 64);
  expect_all(uniform_weights(kMxfp4, {8, 64}, kOnes, 254), FOURGE_FP32, 0x1p-125, 256);
  expect_all(with_global(uniform_weights(kMxfp4, {8, 64}, 0x66, 250), 0x1p-120F), FOURGE_FP32, 1024, 0x1p21);
  expect_all(with_global(uniform_weights(kMxfp4, {8, 64}, kOnes, 2), 0x1p125F), FOURGE_FP32, 0x1p-40,
             0x1p-34);
}

TEST_P(LinearCase, ZerosGiveZeros) {
  expect_all(uniform_weights(kNvfp4, {64, 64}, kOnes, kE4m3One), FOURGE_BF16, 0, 0);
  expect_all(with_global(uniform_weights(kNvfp4, {64, 64}, kOnes, kE4m3One), 0), FOURGE_BF16, 1, 0);
}

TEST_P(LinearCase, ScalePaddingAndScratchMayHoldAnything) {
  expect_all(uniform_weights(kNvfp4, {130, 80}, kOnes, kE4m3One), FOURGE_BF16, 1, 80);
  expect_all(uniform_weights(kMxfp4, {130, 96}, kOnes, kE8m0One), FOURGE_BF16, 1, 96);
}

TEST_P(LinearCase, AbsentGlobalScaleIsOne) {
  Tensor w = with_global(uniform_weights(kNvfp4, {64, 64}, kOnes, kE4m3One), 5);
  w.global_scale = nullptr;
  expect_all(w, FOURGE_BF16, 1, 64);
}

TEST_P(LinearCase, NanTokenSpoilsAllItsOutputsAndNoOthers) {
  const Tensor w = uniform_weights(kNvfp4, {40, 64}, 0x00, 0x00);
  for (const int m : {3, 9}) {
    for (const fourge_activation activation : {FOURGE_IDENTITY, FOURGE_GELU, FOURGE_SILU, FOURGE_RELU}) {
      const Tensor x = constant(FOURGE_BF16, {m, 64}, 1);
      x.set(1, 37, reference::kNan);
      const Tensor out(FOURGE_FP16, {m, 40});
      fourge_linear_args args = args_for(x, w, out);
      args.activation = activation;
      run_linear(args);
      for (int i = 0; i < m * 40; ++i) ASSERT_EQ(std::isnan(out.at(i / 40, i % 40)), i / 40 == 1) << i;
    }
  }
}

TEST_P(LinearCase, NanScaleSpoilsItsRowAndNoOthers) {
  for (const Format format : {kNvfp4, kMxfp4}) {
    const Tensor w = random_weights(format, {40, 64});
    w.scale(21, 1) = format.type == FOURGE_NVFP4 ? 0x7F : 0xFF;
    for (const int m : kTokenCounts) {
      const Tensor out = product(gaussian(FOURGE_FP32, {m, 64}), w);
      for (int i = 0; i < m * 40; ++i) ASSERT_EQ(std::isnan(out.at(i / 40, i % 40)), i % 40 == 21) << i;
    }
  }
}

TEST_P(LinearCase, NoColumnsLeaveTheBias) {
  const Tensor bias = gaussian(FOURGE_FP32, {1, 35});
  const Tensor out(FOURGE_FP32, {1, 35});
  fourge_linear_args args = args_for(Tensor(FOURGE_BF16, {1, 0}), Tensor(kNvfp4, {35, 0}), out);
  args.x.data = args.w.data = args.w.scales = nullptr;
  args.w.global_scale = nullptr;
  args.bias = bias;
  run_linear(args);
  EXPECT_EQ(out.values(), bias.values());
}

TEST_P(LinearCase, NoTokensNeedNoWorkspace) {
  const Tensor w = random_weights(kNvfp4, {8, 64});
  const fourge_linear_args args = args_for(Tensor(FOURGE_BF16, {0, 64}), w, Tensor(FOURGE_BF16, {0, 8}));
  EXPECT_OK(fourge_linear(&kCpu, &args));
}

TEST_P(LinearCase, OffsetsBeyond32Bits) {
  constexpr int64_t kStride = (int64_t{1} << 32) + 64;
  constexpr size_t kBytes = (kStride + 64) * 2;
  void* sparse =
      mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(sparse, MAP_FAILED);
  Tensor x(FOURGE_BF16, {2, 32});
  Tensor out(FOURGE_BF16, {2, 32});
  x.data = sparse;
  out.data = static_cast<uint16_t*>(sparse) + 32;
  x.row_stride = out.row_stride = kStride;
  x.fill([](int64_t row, int64_t) { return row + 1; });
  run_linear(args_for(x, uniform_weights(kNvfp4, {32, 32}, kOnes, kE4m3One), out));
  EXPECT_EQ(out.at(0, 31), 32);
  EXPECT_EQ(out.at(1, 31), 64);
  munmap(sparse, kBytes);
}

}  // namespace
