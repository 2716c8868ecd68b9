// The operators that make and take apart quantized tensors.
#include <torch/csrc/stable/ops.h>

#include "torch/result.hpp"

namespace fourge::binding {
namespace {

struct Quantize {
  static constexpr const char* kName = "quantize";
  static constexpr const char* kSchema =
      "quantize(Tensor x, str format, int block, Tensor? global_scale, bool stacked, bool per_row, bool "
      "e5m2) -> "
      "(Tensor, Tensor, Tensor)";

  static void run(Stack& stack) {
    const Operand x("x", stack.take<Tensor>());
    Format format{stack.take<std::string>(), stack.take<int64_t>()};
    const auto given = stack.take<OptionalTensor>();
    const auto stacked = stack.take<bool>();
    const auto per_row = stack.take<bool>();
    format.e5m2 = stack.take<bool>();

    Call call("x", x.data());
    if (given) call.check_device("global_scale", "", *given);
    fourge_quantize_args args{};
    args.x = x.describe(call, stacked);
    args.global_scale_given = given ? 1 : 0;
    const Tensor computed = allocate_global_scale(call, args.x, stacked, per_row, given.has_value());
    const Operand out = Operand::allocate(call, "x", x.sizes(), stacked, format, given.value_or(computed));
    args.out = out.describe(call, stacked);
    check(fourge_quantize(call.context(), &args));
    stack.give(out.data());
    stack.give(out.scales());
    stack.give(computed);
  }
};

struct Dequantize {
  static constexpr const char* kName = "dequantize";
  static constexpr const char* kSchema = "dequantize(" FOURGE_OPERAND("q") ", ScalarType dtype) -> Tensor";

  static void run(Stack& stack) {
    const Operand q("q", stack);
    const auto dtype = stack.take<Dtype>();

    Call call("q", q.data());
    const fourge_tensor source = q.describe(call, q.is_quantized_stack());
    const Operand out = Operand::allocate(call, "dtype", q.sizes(), dtype);
    const fourge_tensor target = out.describe(call, q.is_quantized_stack());
    check(fourge_dequantize(call.context(), &source, &target));
    stack.give(out.data());
  }
};

struct TileScales {
  static constexpr const char* kName = "tile_scales";
  static constexpr const char* kSchema = "tile_scales(Tensor scales, bool stacked) -> Tensor";

  static void run(Stack& stack) {
    const auto given = stack.take<Tensor>();
    const auto stacked = stack.take<bool>();

    const Call call("scales", given);
    require(dtype_of(given) == aoti_torch_dtype_uint8(), "scales must be uint8");
    const Tensor linear = torch::stable::contiguous(given);
    // Tiles depend only on the number of blocks, so any format will do.
    fourge_tensor layout = dense_layout("scales", FOURGE_NVFP4, sizes_of(linear), stacked);
    layout.columns *= layout.block;
    const Tensor tiled = allocate_scales(call, "scales", layout, stacked);
    layout.scales = static_cast<uint8_t*>(tiled.data_ptr());
    check(fourge_tile_scales(call.context(), static_cast<const uint8_t*>(linear.data_ptr()), &layout));
    stack.give(tiled);
  }
};

struct LinearScales {
  static constexpr const char* kName = "linear_scales";
  static constexpr const char* kSchema = "linear_scales(" FOURGE_OPERAND("q") ") -> Tensor";

  static void run(Stack& stack) {
    const Operand q("q", stack);

    Call call("q", q.data());
    const fourge_tensor source = q.describe(call, q.is_quantized_stack());
    require(source.block != 0, "q is ", q.is_quantized() ? q.format().name : "plain",
            ", but only nvfp4, mxfp4 and mxfp8 show block scales");
    Sizes sizes = q.sizes();
    sizes.back() /= source.block;
    const Tensor linear = call.allocate(sizes, aoti_torch_dtype_uint8());
    check(fourge_untile_scales(call.context(), &source, static_cast<uint8_t*>(linear.data_ptr())));
    stack.give(linear);
  }
};

// Takes no codes, so that only the scales have to be copied to the host.
struct CheckScales {
  static constexpr const char* kName = "from_parts";
  static constexpr const char* kSchema =
      "check_scales(Tensor scales, Tensor global_scale, str format, int block, int[] shape) -> ()";

  static void run(Stack& stack) {
    const auto scales = stack.take<Tensor>();
    const auto global_scale = stack.take<Tensor>();
    const Format format{stack.take<std::string>(), stack.take<int64_t>()};
    const auto sizes = stack.take<Sizes>();

    require(scales.is_cpu(), "scales must be on the CPU to be checked");
    Call call("scales", scales);
    fourge_tensor layout = quantized_layout("q", format, sizes, scales.dim() == 2);
    attach_scales(call, "q", scales, global_scale, layout);
    layout.global_scale = static_cast<float*>(call.dense(global_scale));
    check(fourge_check_scales(&layout));
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fourge, library) {
  library.def(Quantize::kSchema).def(Dequantize::kSchema);
  library.def(TileScales::kSchema).def(LinearScales::kSchema).def(CheckScales::kSchema);
}

STABLE_TORCH_LIBRARY_IMPL(fourge, CompositeExplicitAutograd, library) {
  library.impl("quantize", boxed<Quantize>).impl("dequantize", boxed<Dequantize>);
  library.impl("tile_scales", boxed<TileScales>).impl("linear_scales", boxed<LinearScales>);
  library.impl("check_scales", boxed<CheckScales>);
}

}  // namespace fourge::binding

// For the fake kernel of quantize, which can call no operator. Zero for what the real call refuses.
extern "C" FOURGE_API int64_t fourge_torch_w4a8_row_bytes(int32_t device, int64_t columns) {
  const fourge_tensor row = fourge_matrix(FOURGE_W4A8, 1, columns, nullptr);
  fourge_storage storage{};
  fourge_storage_of(device, &row, &storage);
  return storage.row_bytes;
}
