// This instruction set's entry points, which its KernelSet lists.
#pragma once

#include "format/moe.hpp"

namespace fourge::cpu::FOURGE_ISA {

void quantize_tensor(const fourge_context& context, const fourge_quantize_args& args);
void dequantize_tensor(const fourge_context& context, const fourge_tensor& x, const fourge_tensor& out);
void norm(const fourge_context& context, const fourge_norm_args& args);
size_t linear_workspace_bytes(const fourge_linear_args& args);
void linear(const fourge_context& context, const fourge_linear_args& args);
size_t moe_workspace_bytes(const MoeCall& call);
void moe(const fourge_context& context, const MoeCall& call);

}  // namespace fourge::cpu::FOURGE_ISA
