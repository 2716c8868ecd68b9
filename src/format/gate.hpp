// A gated product's columns, and its formula.
#pragma once

#include "format/activation.hpp"

namespace fourge {

// The two weight rows behind a column of the result.
struct GateRows {
  int64_t gate, up;
};

FOURGE_INLINE GateRows gate_rows(const fourge_gate& gate, int64_t weight_rows, int64_t column) {
  const int64_t run = gate.interleave;
  const int64_t first = run == 0 ? column : column + (column & -run);
  const int64_t second = first + (run == 0 ? weight_rows / 2 : run);
  return gate.up_first != 0 ? GateRows{second, first} : GateRows{first, second};
}

// The limits keep a NaN.
template <class Activation>
FOURGE_INLINE float apply_gate(const fourge_gate& options, Activation activation, float gate, float up) {
  return activation(smaller(gate, options.clamp)) *
         (larger(smaller(up, options.clamp), -options.clamp) + options.up_offset);
}

}  // namespace fourge
