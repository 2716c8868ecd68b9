// One library's linear layer, from fp32 activations to fp32 results.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "fourge/fourge.h"

struct Problem {
  int64_t rows, columns;
  int threads;
  int copies;  // of the weights; calls take them in turn, so that none is still in a cache
  std::vector<float> weights;
};

class Layer {
 public:
  virtual ~Layer() = default;

  // Does what an engine does once for a batch size: plans, and allocates.
  virtual void prepare(const std::vector<float>& tokens) = 0;
  // Returns the results, token by token.
  virtual const float* run() = 0;
  // The weights as this library quantized them.
  [[nodiscard]] virtual std::vector<float> dequantized() const = 0;
};

std::unique_ptr<Layer> fourge_layer(const Problem& problem, fourge_precision precision);
std::unique_ptr<Layer> ggml_nvfp4_layer(const Problem& problem);
std::unique_ptr<Layer> ggml_repacked_q4_0_layer(const Problem& problem);
