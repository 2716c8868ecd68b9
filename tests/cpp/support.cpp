#include "support.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <thread>

namespace {

// Each test draws the same numbers whichever tests ran before it.
std::mt19937 generator_for(Shape shape) {
  std::seed_seq seed{shape.rows, shape.columns, shape.batches};
  return std::mt19937(seed);
}

fourge_tensor described(fourge_type type, Shape shape) {
  fourge_tensor tensor = fourge_matrix(type, shape.rows, shape.columns, nullptr);
  tensor.batches = shape.batches;
  return tensor;
}

bool has_byte_codes(fourge_type type) {
  return std::ranges::any_of(kEightBitFormats, [&](Format format) { return format.type == type; });
}

Tensor to_receive(Format format, const Tensor& x, fourge_scope scope, float given, Layout layout) {
  Tensor out(format, {x.rows, x.columns, x.batches}, scope, layout);
  for (int64_t row = 0; row < out.all_rows() && given != 0; ++row) out.global(row) = given;
  return out;
}

}  // namespace

Buffer::Buffer(size_t size, size_t alignment) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t usable = (size + page - 1) / page * page;
  void* start = mmap(nullptr, usable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start, usable, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  mapping_ = {start, [length = usable + page](void* at) { munmap(at, length); }};
  bytes_ = {static_cast<uint8_t*>(start) + (usable - size) / alignment * alignment, size};
  std::fill(bytes_.begin(), bytes_.end(), 0xFF);
}

Tensor::Tensor(fourge_type plain, Shape shape, Layout layout) : fourge_tensor(described(plain, shape)) {
  lay_out(layout);
  storage = Buffer(batches * batch_stride * (plain == FOURGE_FP32 ? 4 : 2));
  data = storage.data();
}

void Tensor::lay_out(Layout layout) {
  if (layout == Layout::kColumnMajor) {
    row_stride = 1;
    column_stride = rows;
  } else if (layout == Layout::kSpread) {
    column_stride = 2;
    row_stride = 2 * columns + 3;
    batch_stride = rows * row_stride + 5;
  }
}

Tensor::Tensor(Format format, Shape shape, fourge_scope scope, Layout layout)
    : fourge_tensor(described(format.type, shape)) {
  block = format.block;
  global_scope = scope;
  fourge_storage sizes{};
  EXPECT_OK(fourge_storage_of(FOURGE_CPU, this, &sizes));
  if (has_byte_codes(type)) lay_out(layout);
  storage = Buffer(has_byte_codes(type) ? batches * batch_stride : all_rows() * sizes.row_bytes);
  scale_storage = Buffer(batches * sizes.scale_bytes);
  global_storage = Buffer(sizeof(float) * std::array{int64_t{1}, batches, all_rows()}.at(scope));
  data = storage.data();
  scales = scale_storage.data();
  global_scale = reinterpret_cast<float*>(global_storage.data());
}

uint8_t& Tensor::scale(int64_t row, int64_t block_index) const {
  return scales[row / rows * (std::ssize(scale_storage.bytes()) / batches) +
                reference::tiled_index(row % rows, block_index, columns / block)];
}

float& Tensor::global(int64_t row) const {
  return global_scale[std::array{int64_t{0}, row / rows, row}.at(global_scope)];
}

const reference::FloatFormat& Tensor::element_format() const {
  if (type == FOURGE_BF16) return reference::kBf16;
  if (type == FOURGE_FP16) return reference::kFp16;
  if (type == FOURGE_FP8_E5M2 || type == FOURGE_MXFP8_E5M2) return reference::kE5m2;
  return has_byte_codes(type) ? reference::kE4m3 : reference::kE2m1;
}

uint32_t Tensor::code(int64_t row, int64_t column) const {
  if (has_byte_codes(type)) return static_cast<const uint8_t*>(data)[index(row, column)];
  return static_cast<const uint8_t*>(data)[(row * columns + column) / 2] >> (column % 2 * 4) & 15U;
}

int64_t Tensor::index(int64_t row, int64_t column) const {
  return row / rows * batch_stride + row % rows * row_stride + column * column_stride;
}

void Tensor::set(int64_t row, int64_t column, double value) const {
  if (type == FOURGE_FP32) {
    static_cast<float*>(data)[index(row, column)] = static_cast<float>(value);
    return;
  }
  const reference::FloatFormat& format = element_format();
  const uint32_t special = format.largest + (std::isnan(value) ? 2 : 1);
  static_cast<uint16_t*>(data)[index(row, column)] = std::isfinite(value) ? format.encode(value) : special;
}

void Tensor::fill(const std::function<double(int64_t, int64_t)>& value) const {
  for (int64_t row = 0; row < all_rows(); ++row) {
    for (int64_t column = 0; column < columns; ++column) set(row, column, value(row, column));
  }
}

double Tensor::at(int64_t row, int64_t column) const {
  if (type == FOURGE_FP32) return static_cast<const float*>(data)[index(row, column)];
  if (type == FOURGE_BF16 || type == FOURGE_FP16)
    return element_format().decode(static_cast<const uint16_t*>(data)[index(row, column)]);
  const double block_scale = block == 0 ? 1 : reference::block_scale(type, scale(row, column / block));
  return element_format().decode(code(row, column)) * block_scale * global(row);
}

std::vector<double> Tensor::values() const {
  Tensor readable = *this;
  if (type == FOURGE_W4A8) {
    readable = Tensor(FOURGE_FP32, {rows, columns, batches});
    EXPECT_OK(fourge_dequantize(&kCpu, this, &readable));
  }
  std::vector<double> all(all_rows() * columns);
  for (int64_t i = 0; i < std::ssize(all); ++i) all[i] = readable.at(i / columns, i % columns);
  return all;
}

Tensor constant(fourge_type plain, Shape shape, double value) {
  Tensor tensor(plain, shape);
  tensor.fill([&](int64_t, int64_t) { return value; });
  return tensor;
}

Tensor gaussian(fourge_type plain, Shape shape, Layout layout) {
  Tensor tensor(plain, shape, layout);
  std::mt19937 generator = generator_for(shape);
  std::normal_distribution<double> normal;
  tensor.fill([&](int64_t, int64_t) { return normal(generator); });
  return tensor;
}

Tensor uniform_weights(Format format, Shape shape, uint8_t code, uint8_t scale) {
  Tensor w(format, shape, FOURGE_PER_ROW);
  std::fill_n(w.storage.data(), w.storage.bytes().size(), code);
  for (int64_t row = 0; row < w.all_rows(); ++row) {
    w.global(row) = 1;
    for (int64_t block = 0; block < w.columns / w.block; ++block) w.scale(row, block) = scale;
  }
  return w;
}

Tensor random_weights(Format format, Shape shape, fourge_scope scope) {
  Tensor w(format, shape, scope);
  std::mt19937 generator = generator_for(shape);
  for (uint8_t& byte : w.storage.bytes()) byte = generator();
  for (int64_t row = 0; row < w.all_rows(); ++row) {
    w.global(row) = std::uniform_real_distribution<float>(0.01F, 0.05F)(generator);
    for (int64_t block = 0; block < w.columns / w.block; ++block) {
      w.scale(row, block) = format.type == FOURGE_NVFP4 ? 0x28 + generator() % 32 : 125 + generator() % 4;
    }
  }
  return w;
}

Tensor quantized(const Tensor& x, Format format, fourge_scope scope, float given, Layout layout) {
  Tensor out = to_receive(format, x, scope, given, layout);
  const fourge_quantize_args args{x, out, given != 0 ? 1 : 0};
  EXPECT_OK(fourge_quantize(&kCpu, &args));
  return out;
}

void expect_staged_bytes(const Tensor& plain, const std::function<void(const fourge_output&)>& write) {
  for (const Format format : kAllFormats) {
    for (const bool given : {false, true}) {
      if (plain.columns % (format.type == FOURGE_W4A8 ? 16 : std::max(format.block, 1)) != 0) continue;
      if (given && format.type == FOURGE_W4A8) continue;
      SCOPED_TRACE(testing::Message() << "type " << format.type << ", given " << given);
      const Layout layout = given ? Layout::kColumnMajor : Layout::kDense;
      const Tensor fused = to_receive(format, plain, FOURGE_PER_ROW, 0, layout);
      const Tensor staged = to_receive(format, plain, FOURGE_PER_ROW, 0, layout);
      for (int64_t row = 0; given && row < plain.all_rows(); ++row) {
        fused.global(row) = staged.global(row) = 0.01F * static_cast<float>(1 + row % 5);
      }
      write({fused, plain.type, given ? 1 : 0});
      const fourge_quantize_args args{plain, staged, given ? 1 : 0};
      EXPECT_OK(fourge_quantize(&kCpu, &args));
      EXPECT_EQ(fused.storage.copy(), staged.storage.copy());
      EXPECT_EQ(fused.scale_storage.copy(), staged.scale_storage.copy());
      EXPECT_EQ(fused.global_storage.copy(), staged.global_storage.copy());
    }
  }
}

fourge_linear_args linear_args(const Tensor& x, const Tensor& w, const Tensor& out) {
  fourge_linear_args args = fourge_linear_defaults();
  args.x = x;
  args.w = w;
  args.out.tensor = out;
  return args;
}

void run_linear(const fourge_linear_args& args, fourge_context context) {
  run_planned(fourge_linear_plan, fourge_linear, args, context);
}

std::vector<double> exact_product(const Tensor& x, const Tensor& w) {
  const std::vector<double> tokens = x.values();
  const std::vector<double> weights = w.values();
  std::vector<double> sums;
  for (int64_t token = 0; token < x.all_rows(); ++token) {
    const auto first = tokens.begin() + token * x.columns;
    for (int64_t n = 0; n < w.rows; ++n) {
      const auto row = weights.begin() + (token / x.rows * w.rows + n) * w.columns;
      sums.push_back(std::inner_product(first, first + x.columns, row, 0.0));
    }
  }
  return sums;
}

double relative_error(std::span<const double> found, std::span<const double> expected) {
  EXPECT_EQ(found.size(), expected.size());
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < std::min(found.size(), expected.size()); ++i) {
    error += (found[i] - expected[i]) * (found[i] - expected[i]);
    norm += expected[i] * expected[i];
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

std::vector<std::string> cpu_configs() {
  std::vector<std::string> names;
  while (const char* name = fourge_linear_config(FOURGE_CPU, static_cast<int32_t>(names.size()))) {
    names.emplace_back(name);
  }
  return names;
}

fourge_context context_with(int threads, fourge_parallel_for pool) {
  fourge_context context = kCpu;
  context.threads = threads;
  context.parallel_for = pool;
  return context;
}

void thread_for_each(int64_t count, void (*body)(int64_t, int64_t, void*), void* state) {
  std::vector<std::thread> threads;
  for (int64_t i = count; i > 0; --i) threads.emplace_back(body, i - 1, i, state);
  for (std::thread& thread : threads) thread.join();
}

std::string KernelTest::name(const testing::TestParamInfo<ParamType>& info) {
  return std::get<0>(info.param) + std::array{"_w4a16", "_w4a8", "_w4a4"}.at(std::get<1>(info.param));
}

fourge_linear_args KernelTest::args_for(const Tensor& x, const Tensor& w, const Tensor& out) {
  fourge_linear_args args = linear_args(x, w, out);
  args.config = std::get<0>(GetParam()).c_str();
  args.precision = precision();
  return args;
}

Tensor KernelTest::product(const Tensor& x, const Tensor& w) {
  Tensor out(FOURGE_FP32, {x.rows, w.rows, x.batches});
  run_linear(args_for(x, w, out));
  return out;
}

std::vector<double> KernelTest::expected_product(const Tensor& x, const Tensor& w, float input_scale) {
  if (precision() != FOURGE_PRECISION_W4A4) return exact_product(x, w);
  return exact_product(quantized(x, {w.type, w.block}, FOURGE_PER_ROW, input_scale), w);
}
