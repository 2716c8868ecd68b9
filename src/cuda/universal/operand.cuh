// How a row of either operand, of any type, becomes TF32 in shared memory.
#pragma once

#include "cuda/rows/codecs.cuh"

namespace fourge::gpu::universal {

// One thread's runs along a row. Loading and converting are apart, so that products can lie between.
class OperandRow {
 public:
  // A row that is not `inside` the tensor reads as zeros.
  FOURGE_DEVICE OperandRow(const fourge_tensor& tensor, int batch, int row, bool inside)
      : tensor_(tensor), batch_(batch), row_(row), inside_(inside) {}

  FOURGE_DEVICE void load(int column) {
    const Place at{batch_, row_, column};
    if (!inside_ || columns_from(tensor_, at) <= 0) {
      stored_ = {};
    } else if (tensor_.type == FOURGE_FP32) {
      stored_ = PackedRun<uint32_t>::load(tensor_, at);
    } else if (is_plain(tensor_.type)) {
      keep(SixteenBitRun::load(tensor_, at));
    } else {
      keep(QuantizedRun::load(tensor_, at));
    }
  }

  // Only fp32 is rounded: an element times its block scale fits TF32, as do both 16-bit types.
  FOURGE_DEVICE void convert_to(float* target) const {
    Run run;
    if (tensor_.type == FOURGE_FP32) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) run[i] = round_to_tf32(float_of(stored_.words[i]));
    } else if (is_plain(tensor_.type)) {
      run = widen(tensor_.type, kept<SixteenBitRun>());
    } else {
      run = kept<QuantizedRun>().decode(tensor_.type);
    }
#pragma unroll
    for (int i = 0; i < kRun; i += 4)
      reinterpret_cast<float4*>(target)[i / 4] = {run[i], run[i + 1], run[i + 2], run[i + 3]};
  }

 private:
  static FOURGE_DEVICE float round_to_tf32(float value) {
    uint32_t bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return float_of(bits);
  }

  // Every type shares the same registers.
  template <class Packed>
  FOURGE_DEVICE void keep(const Packed& packed) {
    memcpy(stored_.words, &packed, sizeof(Packed));
  }

  template <class Packed>
  [[nodiscard]] FOURGE_DEVICE Packed kept() const {
    Packed packed;
    memcpy(&packed, stored_.words, sizeof(Packed));
    return packed;
  }

  const fourge_tensor& tensor_;
  int batch_, row_;
  bool inside_;
  PackedRun<uint32_t> stored_{};
};

}  // namespace fourge::gpu::universal
