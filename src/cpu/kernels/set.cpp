#include "cpu/kernel_set.hpp"
#include "cpu/kernels/operations.hpp"

namespace fourge::cpu::FOURGE_ISA {

const KernelSet kKernels = {FOURGE_ISA_NAME,        quantize_tensor, dequantize_tensor,   norm,
                            linear_workspace_bytes, linear,          moe_workspace_bytes, moe};

}  // namespace fourge::cpu::FOURGE_ISA
