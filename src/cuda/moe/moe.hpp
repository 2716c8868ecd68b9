#pragma once

#include "cuda/runtime.hpp"
#include "format/moe.hpp"

namespace fourge::gpu {

void moe(const Queue& queue, const MoeCall& call, char* workspace);

}
