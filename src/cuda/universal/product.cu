#include "cuda/universal/product.hpp"

#include "cuda/finish.cuh"
#include "cuda/universal/operand.cuh"

namespace fourge::gpu::universal {
namespace {

constexpr int kTile = 128;  // tokens, and weight rows
constexpr int kStep = 2 * kRun;
constexpr int kThreads = 2 * kTile;
constexpr int kSkew = 4;  // moves each row of shared memory to other banks

struct Stage {
  float tokens[kTile][kStep + kSkew];
  float weights[kTile][kStep + kSkew];
};

struct alignas(16) Shared {
  union {
    Stage stages[2];
    float sums[kTile][kTile + kSkew];
  };
  float scales[kTile], biases[kTile];  // of the weight rows
};

// With a gate, the first half of a tile's weight rows are its columns' gates, and the second their ups.
FOURGE_INLINE int tile_columns(const Product& product) {
  return product.gate.enabled != 0 ? kTile / 2 : kTile;
}

FOURGE_DEVICE Place tile_corner(const Product& product) {
  const fourge_tensor& out = product.out.tensor;
  const uint32_t down = ceil_div(static_cast<uint32_t>(out.rows), kTile);
  const uint32_t across = ceil_div(static_cast<uint32_t>(out.columns), tile_columns(product));
  return {static_cast<int>(blockIdx.x / down / across), static_cast<int>(blockIdx.x % down * kTile),
          static_cast<int>(blockIdx.x / down % across * tile_columns(product))};
}

// The row of w in one of a tile's slots, or -1 past the last.
FOURGE_DEVICE int weight_row(const Product& product, Place corner, int slot) {
  const int column = corner.column + (slot & (tile_columns(product) - 1));
  if (column >= product.out.tensor.columns) return -1;
  if (product.gate.enabled == 0) return column;
  const GateRows rows = gate_rows(product.gate, product.w.rows, column);
  return static_cast<int>(slot < kTile / 2 ? rows.gate : rows.up);
}

// A lane's part of a row in one step. The order within K is free, so it takes eight adjacent values.
struct Fragment {
  uint32_t values[8];

  static FOURGE_DEVICE Fragment of(const float* row) {
    const auto* fours = reinterpret_cast<const uint4*>(row) + 2 * lane_in_quad();
    const uint4 low = fours[0];
    const uint4 high = fours[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
};

// A warp's 64 tokens by 32 weight rows.
class Accumulator {
 public:
  FOURGE_DEVICE void multiply(const Stage& stage) {
    Fragment weights[kAcross];
#pragma unroll
    for (int n = 0; n < kAcross; ++n)
      weights[n] = Fragment::of(stage.weights[first_slot() + 8 * n + quad_index()]);
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      const Fragment upper = Fragment::of(stage.tokens[token(m)]);
      const Fragment lower = Fragment::of(stage.tokens[token(m) + 8]);
#pragma unroll
      for (int n = 0; n < kAcross; ++n) add_step(sums_[m][n], upper, lower, weights[n]);
    }
  }

  FOURGE_DEVICE void store(Shared& shared) const {
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
#pragma unroll
      for (int n = 0; n < kAcross; ++n) {
        const int slot = first_slot() + 8 * n + 2 * lane_in_quad();
        const float4 sum = sums_[m][n];
        *reinterpret_cast<float2*>(&shared.sums[token(m)][slot]) = {sum.x, sum.y};
        *reinterpret_cast<float2*>(&shared.sums[token(m) + 8][slot]) = {sum.z, sum.w};
      }
    }
  }

 private:
  static constexpr int kDown = 4;    // instructions of 16 tokens
  static constexpr int kAcross = 4;  // and of 8 weight rows

  static FOURGE_DEVICE int token(int m) { return (threadIdx.x / kWarp % 2 * kDown + m) * 16 + quad_index(); }
  static FOURGE_DEVICE int first_slot() { return threadIdx.x / kWarp / 2 * kAcross * 8; }

  // Tensor cores truncate their sums, which adds up over a long K, so each step starts from zero.
  static FOURGE_DEVICE void add_step(float4& sum, const Fragment& upper, const Fragment& lower,
                                     const Fragment& weights) {
    float4 step{};
#pragma unroll
    for (int k = 0; k < 8; k += 2) {
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(step.x), "+f"(step.y), "+f"(step.z), "+f"(step.w)
          : "r"(upper.values[k]), "r"(lower.values[k]), "r"(upper.values[k + 1]), "r"(lower.values[k + 1]),
            "r"(weights.values[k]), "r"(weights.values[k + 1]));
    }
    sum = {sum.x + step.x, sum.y + step.y, sum.z + step.z, sum.w + step.w};
  }

  float4 sums_[kDown][kAcross]{};
};

// Leaves the tile's sums, and its weight rows' scales and biases, in shared memory.
FOURGE_DEVICE void multiply_tile(const Product& product, Place corner, Shared& shared) {
  // Adjacent lanes take adjacent rows, so that column-major operands are read in whole sectors too.
  const int slot = threadIdx.x % kTile;
  const int column = threadIdx.x / kTile * kRun;
  const int row = weight_row(product, corner, slot);
  OperandRow token(product.x, corner.batch, corner.row + slot, corner.row + slot < product.x.rows);
  OperandRow weight(product.w, corner.batch, row, row >= 0);
  if (column == 0) {
    shared.scales[slot] =
        row < 0 || is_plain(product.w.type) ? 1 : global_scale(product.w, corner.batch, row);
    shared.biases[slot] = row < 0 ? 0 : load_bias(product.bias, corner.batch, row);
  }

  Accumulator sums;
  const int steps = ceil_div(static_cast<int>(product.x.columns), kStep);
#pragma unroll 1
  for (int step = 0; step <= steps; ++step) {
    token.load(step * kStep + column);
    weight.load(step * kStep + column);
    if (step > 0) sums.multiply(shared.stages[(step - 1) % 2]);
    token.convert_to(&shared.stages[step % 2].tokens[slot][column]);
    weight.convert_to(&shared.stages[step % 2].weights[slot][column]);
    __syncthreads();
  }
  sums.store(shared);
  __syncthreads();
}

FOURGE_DEVICE void finish_tile(const Product& product, Place corner, const Shared& shared) {
  const int token = threadIdx.x / 2;
  const int row = corner.row + token;
  const bool valid = row < product.x.rows;
  const float token_scale = valid ? global_scale(product.x, corner.batch, row) : 1;
  const auto z_from = [&](int slot) {
    Run z;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float sum = shared.sums[token][slot + i] * shared.scales[slot + i] * token_scale;
      z[i] = fmaf(sum, product.alpha, shared.biases[slot + i]);
    }
    return z;
  };
  Finisher finisher(product);
#pragma unroll 1
  for (int pair = 0; pair < tile_columns(product); pair += 2 * kRun) {
    const int slot = pair + threadIdx.x % 2 * kRun;
    const Place at{corner.batch, row, corner.column + slot};
    Run run = z_from(slot);
    activate_run(product, at, run, z_from(slot | kTile / 2), valid);
    finisher.store(at, run, valid);
  }
  finisher.end();
}

__global__ void __launch_bounds__(kThreads, 1) product_kernel(const __grid_constant__ Product product) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Place corner = tile_corner(product);
  let_next_kernel_start();
  wait_for_earlier_kernels();
  multiply_tile(product, corner, shared);
  finish_tile(product, corner, shared);
}

}  // namespace

void launch_product(const Queue& queue, const Product& product) {
  const fourge_tensor& out = product.out.tensor;
  const int64_t tiles =
      out.batches * ceil_div(out.rows, kTile) * ceil_div(out.columns, tile_columns(product));
  if (tiles > 0) queue.launch(product_kernel, {dim3(tiles), kThreads, sizeof(Shared)}, product);
}

}  // namespace fourge::gpu::universal
