#include "cuda/sm90/host.hpp"

#include <array>

#include "common/error.hpp"
#include "cuda/product.hpp"
#include "cuda/runtime.hpp"

namespace fourge::gpu::sm90 {
namespace {

struct ByteLayout {
  int64_t row, row_stride, batch_stride;
};

ByteLayout bytes_of(const fourge_tensor& t) {
  if (is_fp4(t.type) || t.type == FOURGE_W4A8) {
    const int64_t row = t.type == FOURGE_W4A8 ? W4a8::row_bytes(t.columns) : t.columns / 2;
    return {row, row, row * t.rows};
  }
  // The stride of an axis of size 1 means nothing, but the driver checks it.
  const int64_t size = element_bytes(t.type);
  const int64_t padded = round_up(t.columns * size, 16);
  return {t.columns * size, t.rows > 1 ? t.row_stride * size : padded, t.batch_stride * size};
}

}  // namespace

CUtensorMap map_lines(const fourge_tensor& tensor, int box_rows, int line_bytes) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const ByteLayout bytes = bytes_of(tensor);
  const auto count = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const std::array sizes = {count(bytes.row), count(tensor.rows), count(tensor.batches)};
  const std::array strides = {count(bytes.row_stride),
                              count(tensor.batches > 1 ? bytes.batch_stride : bytes.row_stride)};
  const std::array<cuuint32_t, 3> box = {static_cast<cuuint32_t>(line_bytes),
                                         static_cast<cuuint32_t>(box_rows), 1};
  const std::array<cuuint32_t, 3> ones = {1, 1, 1};
  // Fetching the next line too pays only where rows are far apart.
  const auto promotion =
      bytes.row > 2048 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  CUtensorMap map;
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, tensor.data, sizes.data(),
                                 strides.data(), box.data(), ones.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 line_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                                 promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    fail(FOURGE_RUNTIME_ERROR, "CUDA failed while describing a tensor to the copy engine: error ", result);
  return map;
}

}  // namespace fourge::gpu::sm90
