// Quantizing, dequantizing and tiling, byte for byte against the definitions.
#include <algorithm>
#include <numeric>
#include <utility>

#include "support.hpp"

namespace {

using reference::kE2m1;
using reference::kE4m3;

float expected_global(const Tensor& x, const Tensor& q, int64_t row) {
  if (q.type == FOURGE_MXFP4) return 1;
  float amax = 0;
  for (int64_t other = 0; other < x.all_rows(); ++other) {
    for (int64_t column = 0; column < x.columns && &q.global(other) == &q.global(row); ++column) {
      const auto value = static_cast<float>(x.at(other, column));
      if (std::isfinite(value)) amax = std::max(amax, std::abs(value));
    }
  }
  return std::max(amax / 2688, 0x1p-100F);
}

uint32_t expected_scale(fourge_type format, std::span<const double> block, float global) {
  float amax = 0;
  for (const double value : block) {
    if (!std::isfinite(value)) return format == FOURGE_NVFP4 ? 0x7F : 0xFF;
    amax = std::max(amax, static_cast<float>(std::abs(value)));
  }
  if (format == FOURGE_NVFP4) return kE4m3.encode(std::max(amax / (6 * global), 0x1p-9F));
  uint32_t byte = 0;
  while (amax / global > 6 * reference::e8m0(byte)) ++byte;
  return byte;
}

// Takes q's global scales as they are, and checks every other byte, the padding included.
void expect_blocks(const Tensor& x, const Tensor& q) {
  const Tensor expected({q.type, q.block}, {q.rows, q.columns, q.batches});
  std::fill_n(expected.scales, expected.scale_storage.bytes().size(), 0);
  const std::vector<double> values = x.values();
  for (int64_t at = 0; at < std::ssize(values); at += q.block) {
    const int64_t row = at / q.columns;
    const uint32_t byte = expected_scale(q.type, std::span(values).subspan(at, q.block), q.global(row));
    expected.scale(row, at % q.columns / q.block) = byte;
    const float reciprocal = 1 / (static_cast<float>(reference::block_scale(q.type, byte)) * q.global(row));
    for (int64_t i = at; i < at + q.block; ++i) {
      const uint32_t code =
          std::isnan(reciprocal) ? 0 : kE2m1.encode(static_cast<float>(values[i]) * reciprocal);
      ASSERT_EQ(q.code(row, i % q.columns), code) << "element " << i << " is " << values[i];
    }
  }
  EXPECT_EQ(q.scale_storage.copy(), expected.scale_storage.copy());
}

// Blocks and rows of very different sizes.
Tensor varied(fourge_type type, Shape shape, Layout layout = Layout::kDense) {
  Tensor x = gaussian(type, shape, layout);
  x.fill([&](int64_t row, int64_t column) {
    return std::ldexp(x.at(row, column), static_cast<int>(row % 7 - column / 16 % 23));
  });
  return x;
}

TEST(QuantizeToEightBits, FollowsTheDefinitionsInAnyLayout) {
  const Tensor x = varied(FOURGE_FP32, {9, 352, 2});
  for (const Format format : kEightBitFormats) {
    for (const Layout layout : {Layout::kDense, Layout::kColumnMajor, Layout::kSpread}) {
      const Tensor q = quantized(x, format, FOURGE_PER_ROW, 0, layout);
      const reference::FloatFormat& element = q.element_format();
      const auto largest = static_cast<float>(element.decode(element.largest));
      const int64_t group = format.block == 0 ? x.columns : format.block;
      const Tensor restored(FOURGE_FP32, {9, 352, 2});
      EXPECT_OK(fourge_dequantize(&kCpu, &q, &restored));
      for (int64_t at = 0; at < x.all_rows() * x.columns; at += group) {
        const int64_t row = at / x.columns;
        const int64_t first = at % x.columns;
        double amax = 0;
        for (int64_t i = first; i < first + group; ++i) amax = std::max(amax, std::abs(x.at(row, i)));
        const auto scale = static_cast<float>(
            format.block == 0 ? amax / largest : std::exp2(std::ceil(std::log2(amax / largest))));
        ASSERT_EQ(q.global(row) * (format.block == 0 ? 1 : reference::e8m0(q.scale(row, first / group))),
                  scale);
        for (int64_t i = first; i < first + group; ++i) {
          ASSERT_EQ(q.code(row, i), element.encode(static_cast<float>(x.at(row, i)) * (1 / scale)));
          ASSERT_EQ(restored.at(row, i), static_cast<float>(q.at(row, i)));
        }
      }
    }
  }
}

class Quantize : public testing::TestWithParam<Format> {};

INSTANTIATE_TEST_SUITE_P(Cpu, Quantize, testing::Values(kNvfp4, kMxfp4, kMxfp4By16), [](const auto& info) {
  return (info.param.type == FOURGE_NVFP4 ? "nvfp4_" : "mxfp4_") + std::to_string(info.param.block);
});

TEST_P(Quantize, ComputesGlobalScalesInEveryScope) {
  const Tensor x = varied(FOURGE_FP32, {9, 352, 3});
  for (const fourge_scope scope : {FOURGE_PER_TENSOR, FOURGE_PER_BATCH, FOURGE_PER_ROW}) {
    const Tensor q = quantized(x, GetParam(), scope);
    for (int64_t row = 0; row < x.all_rows(); ++row) ASSERT_EQ(q.global(row), expected_global(x, q, row));
    expect_blocks(x, q);
  }
}

TEST_P(Quantize, KeepsAGivenGlobalScale) {
  const Tensor x = varied(FOURGE_FP32, {9, 352});
  for (const float given : {1.0F, 0.37F, 1e-6F}) {
    const Tensor q = quantized(x, GetParam(), FOURGE_PER_TENSOR, given);
    EXPECT_EQ(q.global(0), given);
    expect_blocks(x, q);
  }
}

TEST_P(Quantize, TakesAnyTypeStridesAndShape) {
  const int block = GetParam().block;
  for (const fourge_type type : {FOURGE_BF16, FOURGE_FP16, FOURGE_FP32}) {
    for (const Layout layout : {Layout::kDense, Layout::kColumnMajor, Layout::kSpread}) {
      for (const Shape shape :
           {Shape{1, block}, Shape{130, 5L * block, 2}, Shape{128, 64}, Shape{3, 33L * block}}) {
        const Tensor x = varied(type, shape, layout);
        expect_blocks(x, quantized(x, GetParam(), FOURGE_PER_BATCH));
      }
    }
  }
}

TEST_P(Quantize, RoundsTiesToEven) {
  const std::vector<double> ties = {0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6};
  const Tensor x(FOURGE_FP32, {1, 32});
  x.fill([&](int64_t, int64_t column) { return column < 8 ? ties[column] : 0; });
  std::vector<double> expected = {0, 1, 1, 2, 2, 4, 4, 6};
  expected.resize(32);
  EXPECT_EQ(quantized(x, GetParam(), FOURGE_PER_TENSOR, 1).values(), expected);
}

TEST_P(Quantize, RoundsTheNeighboursOfTiesOnce) {
  constexpr std::array kTies = {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F};
  const Tensor x(FOURGE_FP32, {4, 2400});
  x.fill([&](int64_t row, int64_t column) {
    const float tie = kTies.at(column % kTies.size());
    return column % 16 == 0 ? 6 : std::nextafter(tie, row % 2 == 0 ? 0.0F : 6.0F) * (row < 2 ? 1.0 : -1.0);
  });
  expect_blocks(x, quantized(x, GetParam(), FOURGE_PER_TENSOR, 1));
}

TEST_P(Quantize, GivesZerosFiniteScales) {
  const Tensor x = constant(FOURGE_BF16, {2, 64}, 0);
  EXPECT_EQ(quantized(x, GetParam(), FOURGE_PER_ROW).values(), x.values());
}

TEST_P(Quantize, ConfinesNanAndInfinityToTheirBlocks) {
  const Tensor x = gaussian(FOURGE_FP16, {3, 128});
  x.set(0, 17, reference::kNan);
  x.set(2, 64, reference::kInfinity);
  const Tensor q = quantized(x, GetParam(), FOURGE_PER_TENSOR);
  EXPECT_EQ(q.global(0), expected_global(x, q, 0));
  expect_blocks(x, q);
}

TEST_P(Quantize, WritesTheGlobalScalesOfEmptyTensors) {
  for (const Shape shape : {Shape{0, 64}, Shape{3, 0}}) {
    const Tensor q = quantized(Tensor(FOURGE_FP32, shape), GetParam(), FOURGE_PER_TENSOR);
    EXPECT_EQ(*q.global_scale, q.type == FOURGE_NVFP4 ? 0x1p-100F : 1);
  }
}

TEST_P(Quantize, DequantizesToAnyTypeAndStrides) {
  const Tensor q = random_weights(GetParam(), {131, 288, 2});
  for (const fourge_type type : {FOURGE_BF16, FOURGE_FP16, FOURGE_FP32}) {
    for (const Layout layout : {Layout::kDense, Layout::kSpread}) {
      const Tensor out(type, {131, 288, 2}, layout);
      const Tensor expected(type, {131, 288, 2}, layout);
      expected.fill([&](int64_t row, int64_t column) { return static_cast<float>(q.at(row, column)); });
      EXPECT_OK(fourge_dequantize(&kCpu, &q, &out));
      EXPECT_EQ(out.storage.copy(), expected.storage.copy());
    }
  }
}

TEST_P(Quantize, TilesAndUntilesScales) {
  for (const int blocks : {1, 4, 7}) {
    const Tensor q(GetParam(), {130, int64_t{blocks} * GetParam().block, 2});
    std::vector<uint8_t> linear(q.all_rows() * blocks);
    std::iota(linear.begin(), linear.end(), 1);
    EXPECT_OK(fourge_tile_scales(&kCpu, linear.data(), &q));
    const Buffer back(linear.size());
    EXPECT_OK(fourge_untile_scales(&kCpu, &q, back.data()));
    EXPECT_EQ(back.copy(), linear);
    for (int i = 0; i < std::ssize(linear); ++i)
      ASSERT_EQ(std::exchange(q.scale(i / blocks, i % blocks), 0), linear[i]);
    EXPECT_EQ(q.scale_storage.copy(), std::vector<uint8_t>(q.scale_storage.bytes().size()));
  }
}

TEST(QuantizeW4a8, StaysWithinHalfAStepOfEachBlockAtAnyMagnitude) {
  for (const int exponent : {-125, -95, -30, 0, 99, 125}) {
    const Tensor x = gaussian(FOURGE_FP32, {5, 304});
    x.fill([&](int64_t row, int64_t column) { return std::ldexp(x.at(row, column), exponent); });
    const std::vector<double> values = x.values();
    const std::vector<double> found = quantized(x, kW4a8, FOURGE_PER_ROW).values();
    for (size_t i = 0; i < values.size(); ++i) {
      const auto block = std::span(values).subspan(i / 16 * 16, 16);
      const auto [low, high] = std::minmax_element(block.begin(), block.end());
      ASSERT_NEAR(found[i], values[i], std::max(-*low, *high) / 127) << "2^" << exponent << ", element " << i;
    }
  }
}

TEST(QuantizeW4a8, KeepsTheLargestFloatFinite) {
  const Tensor x = constant(FOURGE_FP32, {1, 16}, std::numeric_limits<float>::max());
  EXPECT_EQ(quantized(x, kW4a8, FOURGE_PER_ROW).values(), x.values());
}

TEST(QuantizeW4a8, MakesANanTokenNanThroughout) {
  const Tensor x = gaussian(FOURGE_BF16, {2, 48});
  x.set(1, 20, reference::kNan);
  const std::vector<double> found = quantized(x, kW4a8, FOURGE_PER_ROW).values();
  for (size_t i = 0; i < found.size(); ++i) EXPECT_EQ(std::isnan(found[i]), i >= 48) << i;
}

}  // namespace
