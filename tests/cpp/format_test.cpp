// The format logic that the back ends share, over every code.
#include <gtest/gtest.h>

#include "format/activation.hpp"
#include "format/tensor.hpp"
#include "reference.hpp"

namespace fourge {
namespace {

template <class Decode>
void expect_decodes(const reference::FloatFormat& format, const Decode& decode) {
  for (uint32_t code = 0; code < 2 * format.sign(); ++code) {
    const double expected = format.decode(code);
    if (std::isnan(expected)) {
      ASSERT_FALSE(is_finite(decode(code))) << code;
    } else {
      ASSERT_EQ(bits_of(decode(code)), bits_of(static_cast<float>(expected))) << code;
    }
  }
}

// Every value, every tie, and the floats on both sides of each tie.
template <class Encode>
void expect_encodes(const reference::FloatFormat& format, const Encode& encode) {
  for (uint32_t code = 0; code < format.largest; ++code) {
    const auto tie = static_cast<float>((format.decode(code) + format.decode(code + 1)) / 2);
    const auto exact = static_cast<float>(format.decode(code + 1));
    for (const float value : {exact, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, kLargestFloat)}) {
      ASSERT_EQ(encode(value), format.encode(value)) << value;
      ASSERT_EQ(encode(-value), format.encode(-value)) << -value;
    }
  }
}

TEST(Format, E2m1) {
  expect_decodes(reference::kE2m1, [](uint32_t code) { return E2M1::decode(code); });
  expect_encodes(reference::kE2m1, [](float value) { return E2M1::encode(value); });
  EXPECT_EQ(E2M1::encode(1e30F), 7);
  EXPECT_EQ(E2M1::encode(-float_of(kInfinityBits)), 15);
  EXPECT_EQ(E2M1::encode(-0.0F), 8);
}

TEST(Format, E4m3) {
  expect_decodes(reference::kE4m3, [](uint32_t code) { return E4M3::decode(code); });
  expect_encodes(reference::kE4m3, [](float value) { return E4M3::encode(value); });
  EXPECT_EQ(E4M3::encode(float_of(kInfinityBits)), 0x7E);
  EXPECT_EQ(E4M3::encode(float_of(kNanBits)), 0x7F);
}

TEST(Format, E8m0) {
  for (uint32_t code = 0; code < 255; ++code) ASSERT_EQ(E8M0::decode(code), reference::e8m0(code));
  EXPECT_TRUE(std::isnan(E8M0::decode(255)));
}

template <class Half>
void expect_half(const reference::FloatFormat& format) {
  expect_decodes(format, [](uint32_t code) { return Half{static_cast<uint16_t>(code)}.value(); });
  expect_encodes(format, [](float value) { return Half::from(value).bits; });
  EXPECT_EQ(Half::from(kLargestFloat).value(), reference::kInfinity);
  EXPECT_TRUE(std::isnan(Half::from(float_of(kInfinityBits + 1)).value()));
}

TEST(Format, Bf16) { expect_half<Bf16>(reference::kBf16); }
TEST(Format, Fp16) { expect_half<Fp16>(reference::kFp16); }

TEST(Format, MxScaleIsTheSmallestPowerOfTwoThatFits) {
  for (uint32_t byte = 0; byte < 253; ++byte) {
    const float fits = 6 * E8M0::decode(byte);
    ASSERT_EQ(Mxfp4::scale_for(fits, 1), byte);
    ASSERT_EQ(Mxfp4::scale_for(std::nextafter(fits, kLargestFloat), 1), byte + 1);
  }
  EXPECT_EQ(Mxfp4::scale_for(0, 1), 0);
}

TEST(Format, UnusableGlobalScaleGivesNanBlocks) {
  for (const float global : {0.0F, -1.0F, float_of(kInfinityBits), float_of(kNanBits)}) {
    const BlockEncoder<Nvfp4> encoder(bits_of(1.0F), global);
    EXPECT_EQ(encoder.scale(), 0x7F);
    EXPECT_EQ(encoder.code(1), 0);
  }
}

TEST(Format, ActivationsAreAccurateAndKeepNan) {
  for (const fourge_activation activation :
       {FOURGE_IDENTITY, FOURGE_GELU_TANH, FOURGE_GELU, FOURGE_SILU, FOURGE_RELU, FOURGE_RELU2}) {
    const auto check = [&](auto function) {
      for (int step = -1000; step <= 1000; ++step) {
        const float v = std::sinh(static_cast<float>(step) / 40);  // dense near zero, and out to 1e10
        const double expected = reference::activate(activation, v);
        ASSERT_NEAR(function(v), expected, 1e-6 * std::max(1.0, std::abs(expected)))
            << activation << " at " << v;
      }
      EXPECT_TRUE(std::isnan(function(float_of(kNanBits)))) << activation;
    };
    with_activation(activation, check);
  }
}

}  // namespace
}  // namespace fourge
