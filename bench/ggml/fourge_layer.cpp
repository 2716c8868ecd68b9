#include <array>
#include <stdexcept>

#include "layer.hpp"

namespace {

void check(fourge_status status) {
  if (status != FOURGE_OK) throw std::runtime_error(fourge_last_error());
}

// Aligned to a cache line, as PyTorch's and ggml's tensors are.
struct alignas(FOURGE_WORKSPACE_ALIGNMENT) Line {
  std::array<uint8_t, FOURGE_WORKSPACE_ALIGNMENT> bytes;
};

std::vector<Line> allocate(size_t bytes) { return std::vector<Line>(bytes / sizeof(Line) + 1); }

class FourgeLayer final : public Layer {
 public:
  FourgeLayer(const Problem& problem, fourge_precision precision)
      : context_{FOURGE_CPU, problem.threads, nullptr, nullptr, 0, nullptr} {
    args_.precision = precision;
    args_.w = fourge_matrix(FOURGE_NVFP4, problem.rows, problem.columns, nullptr);
    args_.w.global_scale = &global_scale_;
    fourge_storage storage{};
    check(fourge_storage_of(FOURGE_CPU, &args_.w, &storage));
    copies_.push_back({allocate(storage.row_bytes * problem.rows), allocate(storage.scale_bytes)});
    take_next_copy();
    const fourge_quantize_args quantize{input(problem.weights), args_.w, 0};
    check(fourge_quantize(&context_, &quantize));
    copies_.resize(problem.copies, Weights(copies_.front()));
    take_next_copy();
  }

  void prepare(const std::vector<float>& tokens) override {
    args_.x = input(tokens);
    results_.resize(args_.x.rows * args_.w.rows);
    args_.out.tensor = fourge_matrix(FOURGE_FP32, args_.x.rows, args_.w.rows, results_.data());
    fourge_plan plan{};
    check(fourge_linear_plan(&context_, &args_, &plan));
    workspace_ = allocate(plan.workspace_bytes);
    context_.workspace = workspace_.data();
    context_.workspace_bytes = plan.workspace_bytes;
  }

  const float* run() override {
    take_next_copy();
    check(fourge_linear(&context_, &args_));
    return results_.data();
  }

  [[nodiscard]] std::vector<float> dequantized() const override {
    std::vector<float> values(args_.w.rows * args_.w.columns);
    const fourge_tensor out = fourge_matrix(FOURGE_FP32, args_.w.rows, args_.w.columns, values.data());
    check(fourge_dequantize(&context_, &args_.w, &out));
    return values;
  }

 private:
  struct Weights {
    std::vector<Line> codes, scales;
  };

  [[nodiscard]] fourge_tensor input(const std::vector<float>& values) const {
    const int64_t columns = args_.w.columns;
    return fourge_matrix(FOURGE_FP32, std::ssize(values) / columns, columns,
                         const_cast<float*>(values.data()));
  }

  void take_next_copy() {
    Weights& weights = copies_[calls_++ % copies_.size()];
    args_.w.data = weights.codes.data();
    args_.w.scales = reinterpret_cast<uint8_t*>(weights.scales.data());
  }

  fourge_context context_;
  fourge_linear_args args_ = fourge_linear_defaults();
  float global_scale_ = 1;
  std::vector<Weights> copies_;
  size_t calls_ = 0;
  std::vector<Line> workspace_;
  std::vector<float> results_;
};

}  // namespace

std::unique_ptr<Layer> fourge_layer(const Problem& problem, fourge_precision precision) {
  return std::make_unique<FourgeLayer>(problem, precision);
}
