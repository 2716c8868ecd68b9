// From router logits to each token's experts and weights.
#pragma once

#include "fourge/fourge.h"

namespace fourge::cpu {

void route(const fourge_context& context, const fourge_route_args& args);

}  // namespace fourge::cpu
