// The operations that are compiled once for each instruction set.
#pragma once

#include "format/moe.hpp"

namespace fourge::cpu {

struct KernelSet {
  const char* name;
  void (*quantize)(const fourge_context&, const fourge_quantize_args&);
  void (*dequantize)(const fourge_context&, const fourge_tensor& x, const fourge_tensor& out);
  void (*norm)(const fourge_context&, const fourge_norm_args&);
  size_t (*linear_workspace_bytes)(const fourge_linear_args&);
  void (*linear)(const fourge_context&, const fourge_linear_args&);
  size_t (*moe_workspace_bytes)(const MoeCall&);
  void (*moe)(const fourge_context&, const MoeCall&);
};

namespace avx512 {
extern const KernelSet kKernels;
}
namespace avx2 {
extern const KernelSet kKernels;
}
namespace portable {
extern const KernelSet kKernels;
}

}  // namespace fourge::cpu
