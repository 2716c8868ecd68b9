#pragma once

#include "cuda/plan.hpp"

namespace fourge::gpu {

// Whether a fast kernel's tile is worth timing for this many tokens. Planning is part of every call,
// so most are ruled out at a glance.
bool suits(const KernelConfig& config, int tokens);

// How long a plan for a fast kernel would take, for choosing between plans.
float estimate_microseconds(const Device& device, const Plan& plan, const fourge_tensor& w);

// A launch of a kernel whose warps split K.
struct FewLaunch {
  int64_t blocks;
  int warps;
  int steps;  // of a block
  float megabytes;
};

float estimate_microseconds(const Device& device, const KernelConfig& config, const FewLaunch& launch);
float megabytes_of(const fourge_tensor& w);

}  // namespace fourge::gpu
