// Chooses an instruction set, and hands each operation to its kernels.
#include "common/backend.hpp"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "common/error.hpp"
#include "cpu/int8_block.hpp"
#include "cpu/kernel_set.hpp"
#include "cpu/route.hpp"
#include "cpu/scales.hpp"

namespace fourge::cpu {
namespace {

// Fastest first.
std::vector<const KernelSet*> runnable_sets() {
  std::vector<const KernelSet*> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
    sets.push_back(&avx512::kKernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&avx2::kKernels);
#endif
  sets.push_back(&portable::kKernels);
  return sets;
}

fourge_plan plan_for(const KernelSet& set, size_t workspace_bytes) {
  fourge_plan plan{workspace_bytes, {}};
  std::string_view(set.name).copy(plan.kernel, sizeof(plan.kernel) - 1);
  return plan;
}

class CpuBackend final : public Backend {
 public:
  CpuBackend() : sets_(runnable_sets()) {
    for (const KernelSet* set : sets_) names_.push_back(set->name);
    const char* variable = std::getenv("FOURGE_CPU");  // NOLINT(concurrency-mt-unsafe): read once
    const std::string_view cap = variable == nullptr ? "" : variable;
    require(cap.empty() || cap == "avx512" || cap == "avx2" || cap == "portable", "FOURGE_CPU is '", cap,
            "', but must be avx512, avx2 or portable");
    default_ = &named_or(cap, *sets_.front());
  }

  [[nodiscard]] int64_t w4a8_row_bytes(int64_t columns) const override { return int8_row_bytes(columns); }

  void tile_scales(const fourge_context& context, const uint8_t* linear,
                   const fourge_tensor& tensor) const override {
    clear_scale_padding(tensor);
    copy_scales_to_tiles(context, linear, tensor);
  }

  void untile_scales(const fourge_context& context, const fourge_tensor& tensor,
                     uint8_t* linear) const override {
    copy_scales_from_tiles(context, tensor, linear);
  }

  void quantize(const fourge_context& context, const fourge_quantize_args& args) const override {
    prepare_scales({args.out, args.x.type, args.global_scale_given});
    default_->quantize(context, args);
  }

  void dequantize(const fourge_context& context, const fourge_tensor& x,
                  const fourge_tensor& out) const override {
    default_->dequantize(context, x, out);
  }

  void norm(const fourge_context& context, const fourge_norm_args& args) const override {
    prepare_scales(args.out);
    default_->norm(context, args);
  }

  [[nodiscard]] std::span<const char* const> linear_configs(int /*device*/) const override { return names_; }

  [[nodiscard]] fourge_plan plan_linear(const fourge_context& /*context*/,
                                        const fourge_linear_args& args) const override {
    const KernelSet& set = set_for(args.config);
    return plan_for(set, set.linear_workspace_bytes(args));
  }

  void linear(const fourge_context& context, const fourge_linear_args& args) const override {
    prepare_scales(args.out);
    set_for(args.config).linear(context, args);
  }

  void route(const fourge_context& context, const fourge_route_args& args) const override {
    cpu::route(context, args);
  }

  [[nodiscard]] std::span<const char* const> moe_configs(int /*device*/) const override { return names_; }

  [[nodiscard]] fourge_plan plan_moe(const fourge_context& /*context*/, const MoeCall& call) const override {
    const KernelSet& set = set_for(call.config);
    return plan_for(set, set.moe_workspace_bytes(call));
  }

  void moe(const fourge_context& context, const MoeCall& call) const override {
    set_for(call.config).moe(context, call);
  }

 private:
  [[nodiscard]] const KernelSet& named_or(std::string_view name, const KernelSet& otherwise) const {
    const auto found = std::find(names_.begin(), names_.end(), name);
    return found == names_.end() ? otherwise : *sets_[found - names_.begin()];
  }

  [[nodiscard]] const KernelSet& set_for(const char* config) const {
    const std::string_view name = config == nullptr ? "" : config;
    require(name.find(':') == std::string_view::npos, "config is '", name,
            "', but CPU kernels take no options after a colon");
    return named_or(name, *default_);
  }

  std::vector<const KernelSet*> sets_;
  std::vector<const char*> names_;
  const KernelSet* default_ = nullptr;
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace fourge::cpu
