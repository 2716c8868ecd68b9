#include <ggml-alloc.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <stdexcept>
#include <string_view>

#include "layer.hpp"

namespace {

// Weights put in this kind of buffer are reordered for ggml's fastest kernels.
ggml_backend_buffer_type_t repacking_buffer_type() {
  ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
  const auto extra_types = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts"));
  for (auto* type = extra_types(ggml_backend_reg_dev_get(cpu, 0)); *type != nullptr; ++type) {
    if (std::string_view(ggml_backend_buft_name(*type)) == "CPU_REPACK") return *type;
  }
  throw std::runtime_error("this ggml was built without GGML_CPU_REPACK");
}

class GgmlLayer final : public Layer {
 public:
  GgmlLayer(const Problem& problem, ggml_type type, ggml_backend_buffer_type_t buffer_type)
      : threads_(problem.threads),
        quantized_(ggml_row_size(type, problem.columns) * problem.rows),
        weight_context_(ggml_init({ggml_tensor_overhead() * problem.copies, nullptr, true})) {
    ggml_cpu_init();
    ggml_quantize_chunk(type, problem.weights.data(), quantized_.data(), 0, problem.rows, problem.columns,
                        nullptr);
    for (int i = 0; i < problem.copies; ++i) {
      copies_.push_back(ggml_new_tensor_2d(weight_context_.get(), type, problem.columns, problem.rows));
    }
    weight_buffer_.reset(ggml_backend_alloc_ctx_tensors_from_buft(weight_context_.get(), buffer_type));
    if (buffer_type != ggml_backend_cpu_buffer_type() && copies_.front()->extra == nullptr) {
      throw std::runtime_error("ggml does not repack this shape on this CPU");
    }
    for (ggml_tensor* copy : copies_) ggml_backend_tensor_set(copy, quantized_.data(), 0, quantized_.size());
  }

  void prepare(const std::vector<float>& tokens) override {
    ggml_tensor* w = copies_.front();
    call_context_.reset(ggml_init({2 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true}));
    ggml_tensor* x =
        ggml_new_tensor_2d(call_context_.get(), GGML_TYPE_F32, w->ne[0], std::ssize(tokens) / w->ne[0]);
    product_ = ggml_mul_mat(call_context_.get(), w, x);
    graph_ = ggml_new_graph(call_context_.get());
    ggml_build_forward_expand(graph_, product_);
    call_buffer_.reset(
        ggml_backend_alloc_ctx_tensors_from_buft(call_context_.get(), ggml_backend_cpu_buffer_type()));
    ggml_backend_tensor_set(x, tokens.data(), 0, ggml_nbytes(x));
    // Without a pool, ggml makes and frees one in every call.
    ggml_threadpool_params pool = ggml_threadpool_params_default(threads_);
    pool_.reset(ggml_threadpool_new(&pool));
    plan_ = ggml_graph_plan(graph_, threads_, pool_.get());
    workspace_.resize(plan_.work_size);
    plan_.work_data = workspace_.data();
  }

  const float* run() override {
    product_->src[0] = copies_[calls_++ % copies_.size()];
    if (ggml_graph_compute(graph_, &plan_) != GGML_STATUS_SUCCESS) throw std::runtime_error("ggml failed");
    return static_cast<const float*>(product_->data);
  }

  [[nodiscard]] std::vector<float> dequantized() const override {
    const ggml_tensor* w = copies_.front();
    std::vector<float> values(ggml_nelements(w));
    ggml_get_type_traits(w->type)->to_float(quantized_.data(), values.data(), std::ssize(values));
    return values;
  }

 private:
  int threads_;
  std::vector<uint8_t> quantized_;
  ggml_context_ptr weight_context_, call_context_;
  ggml_backend_buffer_ptr weight_buffer_, call_buffer_;
  std::unique_ptr<ggml_threadpool, void (*)(ggml_threadpool*)> pool_{nullptr, ggml_threadpool_free};
  std::vector<ggml_tensor*> copies_;
  size_t calls_ = 0;
  ggml_tensor* product_ = nullptr;
  ggml_cgraph* graph_ = nullptr;
  ggml_cplan plan_{};
  std::vector<uint8_t> workspace_;
};

}  // namespace

std::unique_ptr<Layer> ggml_nvfp4_layer(const Problem& problem) {
  return std::make_unique<GgmlLayer>(problem, GGML_TYPE_NVFP4, ggml_backend_cpu_buffer_type());
}

std::unique_ptr<Layer> ggml_repacked_q4_0_layer(const Problem& problem) {
  return std::make_unique<GgmlLayer>(problem, GGML_TYPE_Q4_0, repacking_buffer_type());
}
