// PyTorch's broadcasting, as the C API's.
#pragma once

#include "torch/operand.hpp"

namespace fourge::binding {

// A view wherever two strides can step through the rows; otherwise a copy. Absent if not given.
fourge_tensor describe_broadcast(Call& call, const Operand& operand, const char* target_name,
                                 const Sizes& target);

}  // namespace fourge::binding
