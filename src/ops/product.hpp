// The rules that linear and the experts' products share. Names are the arguments', for the message.
#pragma once

#include <span>
#include <string_view>

#include "fourge/fourge.h"

namespace fourge {

// A disabled gate comes back with the options that change nothing.
fourge_gate checked_gate(const fourge_gate& gate, const char* w_name, const fourge_tensor& w);
// Accepts an absent bias.
void check_bias(const char* name, const fourge_tensor& bias, const char* w_name, const fourge_tensor& w);
void check_activation(const fourge_activation& activation);
void check_precision(const fourge_precision& precision);
// Only host memory can be checked without stalling.
void check_input_scales(const char* name, const fourge_context& context, const float* scales, int64_t count);
// Tiles are written while others still read their inputs. Accepts absent tensors.
void check_apart(const char* name, const fourge_tensor& output, const char* input_name,
                 const fourge_tensor& input);

void check_config(std::string_view config, std::span<const char* const> known);
// NULL past the last.
const char* config_at(std::span<const char* const> known, int32_t index);
void check_workspace(const fourge_context& context, size_t needed);

}  // namespace fourge
