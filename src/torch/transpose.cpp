// Some checkpoints store their weights transposed, and PyTorch would copy them byte by byte.
#include <cstring>

#include "torch/call.hpp"

namespace fourge::binding {
namespace {

constexpr int64_t kSide = 64;  // a cache line each way
constexpr int64_t kLanes = 16;
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Tile = std::array<uint8_t, kSide * kSide>;

// Each round rotates the eight bits of a byte's place by one, so four swap its row with its column.
void transpose_square(const uint8_t* from, uint8_t* to) {
  std::array<Bytes, kLanes> rows{};
  for (int64_t i = 0; i < kLanes; ++i) std::memcpy(&rows[i], from + i * kSide, kLanes);
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    const auto before = rows;
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      const Bytes a = before[i];
      const Bytes b = before[i + kLanes / 2];
      rows[2 * i] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      rows[2 * i + 1] =
          __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
  }
  for (int64_t i = 0; i < kLanes; ++i) std::memcpy(to + i * kSide, &rows[i], kLanes);
}

void copy_rows(const uint8_t* from, int64_t from_stride, uint8_t* to, int64_t to_stride, int64_t rows,
               int64_t width) {
  for (int64_t row = 0; row < rows; ++row) {
    if (width == kSide) {  // a constant size needs no call
      std::memcpy(to + row * to_stride, from + row * from_stride, kSide);
    } else {
      std::memcpy(to + row * to_stride, from + row * from_stride, width);
    }
  }
}

struct Transposition {
  const uint8_t* source;
  uint8_t* out;
  int64_t rows, columns, out_stride;

  void run_strips(int64_t begin, int64_t end) const {
    alignas(kSide) Tile tile{};
    alignas(kSide) Tile turned{};
    for (int64_t column = begin * kSide; column < end * kSide; column += kSide) {
      for (int64_t row = 0; row < rows; row += kSide) {
        const int64_t height = std::min(kSide, rows - row);
        const int64_t width = std::min(kSide, columns - column);
        copy_rows(source + row * columns + column, columns, tile.data(), kSide, height, width);
        for (int64_t i = 0; i < kSide; i += kLanes) {
          for (int64_t j = 0; j < kSide; j += kLanes)
            transpose_square(&tile[i * kSide + j], &turned[j * kSide + i]);
        }
        copy_rows(turned.data(), kSide, out + column * out_stride + row, out_stride, width, height);
      }
    }
  }
};

struct TransposeBytes {
  static constexpr const char* kName = "transpose_bytes";
  static constexpr const char* kSchema = "transpose_bytes(Tensor source, Tensor(a!) out) -> ()";

  static void run(Stack& stack) {
    const auto source = stack.take<Tensor>();
    const auto out = stack.take<Tensor>();

    for (const Tensor* matrix : {&source, &out}) {
      require(matrix->is_cpu() && matrix->dim() == 2 && dtype_of(*matrix) == aoti_torch_dtype_uint8(),
              "source and out must be uint8 matrices on the CPU");
    }
    require(out.size(0) == source.size(1) && out.size(1) == source.size(0) && out.stride(1) == 1,
            "out must have the shape of source's transpose, and rows without gaps");
    Call call("source", source);
    Transposition work{static_cast<const uint8_t*>(call.dense(source)), static_cast<uint8_t*>(out.data_ptr()),
                       source.size(0), source.size(1), out.stride(0)};
    call.context()->parallel_for((work.columns + kSide - 1) / kSide,
                                 [](int64_t begin, int64_t end, void* state) {
                                   static_cast<const Transposition*>(state)->run_strips(begin, end);
                                 },
                                 &work);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fourge, library) { library.def(TransposeBytes::kSchema); }
STABLE_TORCH_LIBRARY_IMPL(fourge, CompositeExplicitAutograd, library) {
  library.impl("transpose_bytes", boxed<TransposeBytes>);
}

}  // namespace fourge::binding
