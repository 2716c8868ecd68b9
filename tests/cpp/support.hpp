// Tensors that own their memory, and calls that check their status.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "fourge/fourge.h"
#include "reference.hpp"

#define EXPECT_OK(call) EXPECT_EQ(call, FOURGE_OK) << fourge_last_error()

inline constexpr fourge_context kCpu{FOURGE_CPU, 0, nullptr, nullptr, 0, nullptr};

// Bytes that start as 0xFF, which is NaN in every type, and end where a forbidden page begins, so
// that going past them stops the test. Alignment leaves a gap of less than `alignment` there.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size, size_t alignment = 1);

  [[nodiscard]] uint8_t* data() const { return bytes_.data(); }
  [[nodiscard]] std::span<uint8_t> bytes() const { return bytes_; }
  [[nodiscard]] std::vector<uint8_t> copy() const { return {bytes_.begin(), bytes_.end()}; }

 private:
  std::shared_ptr<void> mapping_;
  std::span<uint8_t> bytes_;
};

struct Shape {
  int64_t rows, columns, batches = 1;
};

struct Format {
  fourge_type type;
  int block;
};

inline constexpr Format kNvfp4{FOURGE_NVFP4, 16};
inline constexpr Format kMxfp4{FOURGE_MXFP4, 32};
inline constexpr Format kMxfp4By16{FOURGE_MXFP4, 16};
inline constexpr Format kW4a8{FOURGE_W4A8, 0};
inline constexpr Format kFp8{FOURGE_FP8, 0};
inline constexpr Format kFp8E5m2{FOURGE_FP8_E5M2, 0};
inline constexpr Format kMxfp8{FOURGE_MXFP8, 32};
inline constexpr Format kMxfp8E5m2{FOURGE_MXFP8_E5M2, 32};
inline constexpr std::array kEightBitFormats = {kFp8, kFp8E5m2, kMxfp8, kMxfp8E5m2};
inline constexpr std::array kAllFormats = {kNvfp4, kMxfp4,   kMxfp4By16, kW4a8,
                                           kFp8,   kFp8E5m2, kMxfp8,     kMxfp8E5m2};

enum class Layout { kDense, kColumnMajor, kSpread };

// Copies share memory. Rows are numbered through the batches.
struct Tensor : fourge_tensor {
  Buffer storage, scale_storage, global_storage;

  Tensor(fourge_type plain, Shape shape, Layout layout = Layout::kDense);
  // Only 8-bit codes have a choice of layout.
  Tensor(Format format, Shape shape, fourge_scope scope = FOURGE_PER_TENSOR, Layout layout = Layout::kDense);

  [[nodiscard]] int64_t all_rows() const { return batches * rows; }
  [[nodiscard]] uint8_t& scale(int64_t row, int64_t block_index) const;
  [[nodiscard]] float& global(int64_t row) const;
  [[nodiscard]] const reference::FloatFormat& element_format() const;
  [[nodiscard]] uint32_t code(int64_t row, int64_t column) const;

  // Rounds to the plain type.
  void set(int64_t row, int64_t column, double value) const;
  void fill(const std::function<double(int64_t row, int64_t column)>& value) const;
  [[nodiscard]] double at(int64_t row, int64_t column) const;
  // Row by row. Only w4a8, whose layout is private, is read through the library.
  [[nodiscard]] std::vector<double> values() const;

 private:
  void lay_out(Layout layout);
  [[nodiscard]] int64_t index(int64_t row, int64_t column) const;
};

Tensor constant(fourge_type plain, Shape shape, double value);
Tensor gaussian(fourge_type plain, Shape shape, Layout layout = Layout::kDense);
// One code byte and one scale byte throughout, with a global scale of 1. Padding stays 0xFF.
Tensor uniform_weights(Format format, Shape shape, uint8_t code, uint8_t scale);
// Random codes, scales over several binades, and another global scale for each row or batch.
Tensor random_weights(Format format, Shape shape, fourge_scope scope = FOURGE_PER_ROW);
// `given` is every global scale, or zero to compute them.
Tensor quantized(const Tensor& x, Format format, fourge_scope scope, float given = 0,
                 Layout layout = Layout::kDense);
// Has `write` fill a quantized output of every format, with and without given scales. Each must hold
// the bytes that quantizing `plain` gives.
void expect_staged_bytes(const Tensor& plain, const std::function<void(const fourge_output&)>& write);

fourge_linear_args linear_args(const Tensor& x, const Tensor& w, const Tensor& out);
// With a workspace of just the planned size.
template <class Plan, class Run, class Args>
void run_planned(Plan make_plan, Run run, const Args& args, fourge_context context = kCpu) {
  fourge_plan plan{};
  EXPECT_OK(make_plan(&context, &args, &plan));
  const Buffer workspace(plan.workspace_bytes, FOURGE_WORKSPACE_ALIGNMENT);
  context.workspace = workspace.data();
  context.workspace_bytes = plan.workspace_bytes;
  EXPECT_OK(run(&context, &args));
}
void run_linear(const fourge_linear_args& args, fourge_context context = kCpu);
// x . transpose(w) in fp64, row by row.
std::vector<double> exact_product(const Tensor& x, const Tensor& w);
double relative_error(std::span<const double> found, std::span<const double> expected);

std::vector<std::string> cpu_configs();
fourge_context context_with(int threads, fourge_parallel_for pool);
// A pool in which the last range starts first, each on a thread of its own.
void thread_for_each(int64_t count, void (*body)(int64_t, int64_t, void*), void* state);

// Runs a test on every instruction set of this machine, in every precision.
class KernelTest : public testing::TestWithParam<std::tuple<std::string, fourge_precision>> {
 public:
  static auto all() {
    return testing::Combine(
        testing::ValuesIn(cpu_configs()),
        testing::Values(FOURGE_PRECISION_W4A16, FOURGE_PRECISION_W4A8, FOURGE_PRECISION_W4A4));
  }
  static std::string name(const testing::TestParamInfo<ParamType>& info);

 protected:
  static fourge_precision precision() { return std::get<1>(GetParam()); }
  static fourge_linear_args args_for(const Tensor& x, const Tensor& w, const Tensor& out);
  static Tensor product(const Tensor& x, const Tensor& w);
  // The product of the operands that this precision's bound refers to.
  static std::vector<double> expected_product(const Tensor& x, const Tensor& w, float input_scale = 0);
  // The CPU's 8-bit activations are much better than the 4% that every back end promises.
  static double bound() { return precision() == FOURGE_PRECISION_W4A8 ? 0.015 : 1e-4; }
};
