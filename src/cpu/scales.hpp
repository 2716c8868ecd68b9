// Moves block scales into and out of their tiles.
#pragma once

#include "format/tensor.hpp"

namespace fourge::cpu {

// Zeroes every tile that holds padding, so it comes before the scales are written.
void clear_scale_padding(const fourge_tensor& tensor);
// Writes the scales of an output that do not depend on its values: padding, and MX's global scale of 1.
void prepare_scales(const fourge_output& out);
void copy_scales_to_tiles(const fourge_context& context, const uint8_t* linear, const fourge_tensor& tensor);
void copy_scales_from_tiles(const fourge_context& context, const fourge_tensor& tensor, uint8_t* linear);

}  // namespace fourge::cpu
