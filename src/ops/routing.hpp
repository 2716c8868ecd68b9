// The rules of a routing, for the operation that writes one and those that read it.
#pragma once

#include "fourge/fourge.h"

namespace fourge {

void check_expert_count(const char* name, const fourge_tensor& tensor, int64_t experts);
// Shapes and pointers; it reads no id.
void check_routing(const fourge_routing& routing);
// The ids must be in host memory.
void check_expert_ids(const fourge_routing& routing, int64_t experts);

}  // namespace fourge
