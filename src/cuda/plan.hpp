// How a product will run. Planning is pure host code, so it is tested without a GPU.
#pragma once

#include <cstddef>

#include "cuda/configs.hpp"
#include "cuda/device.hpp"
#include "cuda/schedule.hpp"
#include "fourge/fourge.h"

namespace fourge::gpu {

// What a launch before the product does to x.
enum class Preparation {
  kNone,
  kCopy,    // strided or unaligned
  kExpand,  // quantized, to bf16
  kSplit,   // fp32, to two bf16 rows
  kW4a8,
  kW4a4,
};

struct WorkspaceLayout {
  size_t operand, token_scales, partial_sums, flags;  // offsets
  size_t bytes;
};

struct Plan {
  int config;  // in kConfigs
  Preparation preparation;
  fourge_type operand;  // what the product's kernel reads
  int tokens;           // its rows
  int splits;           // warps of a few-token block, or clusters that share a leftover wgmma tile
  Schedule schedule;    // for wgmma
  int prefetch_steps;   // of weights, brought into L2 while the kernel before is still running
  WorkspaceLayout workspace;
};

bool is_available(const Device& device, const KernelConfig& config);
Plan plan_product(const Device& device, const fourge_linear_args& args);
fourge_plan describe(const Plan& plan);

}  // namespace fourge::gpu
