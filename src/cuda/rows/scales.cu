// Moving block scales between the tiled and the linear layout.
#include "cuda/primitives.cuh"
#include "cuda/rows/rows.hpp"
#include "format/tensor.hpp"

namespace fourge::gpu {
namespace {

struct ScaleMove {
  Tiling direction;
  fourge_tensor tensor;
  uint8_t* linear;
};

__global__ void move_scales_kernel(const __grid_constant__ ScaleMove move) {
  const fourge_tensor& t = move.tensor;
  uint8_t* tiled = row_scales(t, blockIdx.x / t.rows, blockIdx.x % t.rows);
  uint8_t* linear = move.linear + blockIdx.x * blocks_per_row(t);
  wait_for_earlier_kernels();
  for (int block = threadIdx.x; block < blocks_per_row(t); block += blockDim.x) {
    if (move.direction == Tiling::kTile) {
      tiled[scale_offset(block)] = linear[block];
    } else {
      linear[block] = tiled[scale_offset(block)];
    }
  }
}

}  // namespace

void move_scales(const Queue& queue, Tiling direction, const fourge_tensor& tensor, uint8_t* linear) {
  if (direction == Tiling::kTile) queue.clear(tensor.scales, tensor.batches * scale_bytes_per_matrix(tensor));
  queue.launch(move_scales_kernel, {dim3(tensor.batches * tensor.rows), 128}, {direction, tensor, linear});
}

}  // namespace fourge::gpu
