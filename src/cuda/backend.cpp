#include "common/backend.hpp"

#include <algorithm>

#include "cuda/rows/rows.hpp"
#include "cuda/sm80/product.hpp"
#include "cuda/sm90/product.hpp"
#include "cuda/universal/product.hpp"

namespace fourge::gpu {
namespace {

fourge_tensor without_stray_scale(fourge_tensor t) {
  if (is_plain(t.type)) t.global_scale = nullptr;
  return t;
}

// What the product's kernel reads: x itself, or its prepared form in the workspace.
fourge_tensor operand_for(const Plan& plan, const fourge_tensor& x, char* workspace) {
  fourge_tensor operand = without_stray_scale(x);
  if (plan.preparation == Preparation::kNone) return operand;
  operand.type = plan.operand;
  operand.data = workspace + plan.workspace.operand;
  operand.rows = plan.tokens;
  operand.batch_stride = operand.rows * x.columns;
  operand.row_stride = x.columns;
  operand.column_stride = 1;
  if (plan.preparation == Preparation::kW4a8 || plan.preparation == Preparation::kW4a4) {
    operand.global_scale = reinterpret_cast<float*>(workspace + plan.workspace.token_scales);
    operand.global_scope = FOURGE_PER_ROW;
  }
  return operand;
}

void launch_product(const Queue& queue, const Plan& plan, const Product& product,
                    [[maybe_unused]] char* workspace) {
  const bool bf16 = plan.operand == FOURGE_BF16;
  const Family family = kConfigs.at(plan.config).family;
  if (family == Family::kUniversal) {
    universal::launch_product(queue, product);
  } else if (family != Family::kWgmma) {
    (bf16 ? sm80::launch_product<FOURGE_BF16> : sm80::launch_product<FOURGE_FP16>)(queue, plan, product);
  } else if constexpr (FOURGE_HOPPER != 0) {
    const auto sixteen_bit = bf16 ? sm90::launch_product<FOURGE_BF16> : sm90::launch_product<FOURGE_FP16>;
    (element_bytes(plan.operand) == 1 ? sm90::launch_product<FOURGE_FP8> : sixteen_bit)(queue, plan, product,
                                                                                        workspace);
  }
}

class GpuBackend final : public Backend {
 public:
  [[nodiscard]] int64_t w4a8_row_bytes(int64_t columns) const override { return W4a8::row_bytes(columns); }

  void tile_scales(const fourge_context& context, const uint8_t* linear,
                   const fourge_tensor& tensor) const override {
    move_scales(Queue(context), Tiling::kTile, tensor, const_cast<uint8_t*>(linear));
  }

  void untile_scales(const fourge_context& context, const fourge_tensor& tensor,
                     uint8_t* linear) const override {
    move_scales(Queue(context), Tiling::kUntile, tensor, linear);
  }

  void quantize(const fourge_context& context, const fourge_quantize_args& args) const override {
    gpu::quantize(Queue(context), args);
  }

  void dequantize(const fourge_context& context, const fourge_tensor& x,
                  const fourge_tensor& out) const override {
    gpu::dequantize(Queue(context), x, out);
  }

  void norm(const fourge_context& context, const fourge_norm_args& args) const override {
    gpu::norm(Queue(context), args);
  }

  // The kernels that a device may lack come last.
  [[nodiscard]] std::span<const char* const> linear_configs(int device) const override {
    static constexpr auto kNames = [] {
      std::array<const char*, kConfigs.size()> names{};
      std::ranges::transform(kConfigs, names.begin(), &KernelConfig::name);
      return names;
    }();
    const auto available = [&](const KernelConfig& config) {
      return is_available(device_at(device), config);
    };
    return std::span(kNames).first(std::ranges::count_if(kConfigs, available));
  }

  [[nodiscard]] fourge_plan plan_linear(const fourge_context& context,
                                        const fourge_linear_args& args) const override {
    return describe(plan_product(device_at(context.device), args));
  }

  void linear(const fourge_context& context, const fourge_linear_args& args) const override {
    const Queue queue(context);
    const Plan plan = plan_product(queue.device(), args);
    auto* workspace = static_cast<char*>(context.workspace);
    Product product{args, plan.preparation == Preparation::kSplit};
    product.x = operand_for(plan, args.x, workspace);
    product.w = without_stray_scale(args.w);
    const fourge_tensor& out = args.out.tensor;
    if (plan.quantizes_after) {
      product.out.tensor =
          fourge_matrix(args.out.rounding, out.rows, out.columns, workspace + plan.workspace.result);
      product.out.tensor.batches = out.batches;
    }
    prepare_operand(queue, plan.preparation, args, product.x);
    launch_product(queue, plan, product, workspace);
    if (plan.quantizes_after) gpu::quantize(queue, {product.out.tensor, out, args.out.global_scale_given});
  }
};

}  // namespace

const Backend& backend() {
  static const GpuBackend instance;
  return instance;
}

}  // namespace fourge::gpu
