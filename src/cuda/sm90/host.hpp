// What the host makes for each launch of the wgmma kernel.
#pragma once

#include <cuda.h>

#include "fourge/fourge.h"

namespace fourge::gpu::sm90 {

// A tensor as bytes, for the copy engine, which moves a line of each of `box_rows` rows, swizzled.
CUtensorMap map_lines(const fourge_tensor& tensor, int box_rows, int line_bytes = 128);

}  // namespace fourge::gpu::sm90
