// What the operations ask of a kind of device.
#pragma once

#include <span>

#include "format/moe.hpp"
#include "fourge/fourge.h"

namespace fourge {

// Arguments arrive checked, with an output's `rounding` filled in. `linear` is never called for an
// empty result, though K may be 0; the other operations may get empty tensors. `config`, if given,
// starts with one of linear_configs().
//
// linear() never gets an output that needs_row_scales(). An MX output with no scale given uses 1,
// which linear() and norm() also write to its global_scale, if it has one.
class Backend {
 public:
  virtual ~Backend() = default;

  // A w4a8 row is self-contained but for its global scale, so rows can be sliced and joined.
  [[nodiscard]] virtual int64_t w4a8_row_bytes(int64_t columns) const = 0;

  // Writes the tiles' padding as zero, as quantize() does.
  virtual void tile_scales(const fourge_context& context, const uint8_t* linear,
                           const fourge_tensor& tensor) const = 0;
  virtual void untile_scales(const fourge_context& context, const fourge_tensor& tensor,
                             uint8_t* linear) const = 0;

  virtual void quantize(const fourge_context& context, const fourge_quantize_args& args) const = 0;
  virtual void dequantize(const fourge_context& context, const fourge_tensor& x,
                          const fourge_tensor& out) const = 0;

  virtual void norm(const fourge_context& context, const fourge_norm_args& args) const = 0;

  [[nodiscard]] virtual std::span<const char* const> linear_configs(int device) const = 0;
  [[nodiscard]] virtual fourge_plan plan_linear(const fourge_context& context,
                                                const fourge_linear_args& args) const = 0;
  // The context holds the workspace that plan_linear() asked for.
  virtual void linear(const fourge_context& context, const fourge_linear_args& args) const = 0;

  virtual void route(const fourge_context& context, const fourge_route_args& args) const = 0;

  // As for linear, but never called without tokens; k, H, I and N may be 0. On the CPU the ids are checked.
  [[nodiscard]] virtual std::span<const char* const> moe_configs(int device) const = 0;
  [[nodiscard]] virtual fourge_plan plan_moe(const fourge_context& context, const MoeCall& call) const = 0;
  virtual void moe(const fourge_context& context, const MoeCall& call) const = 0;
};

namespace cpu {
const Backend& backend();
}

namespace gpu {
// Throws in a build without CUDA.
const Backend& backend();
int device_count();
}  // namespace gpu

}  // namespace fourge
