// A tile's notes, in a producer warp's registers while their loads are under way.
#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/sm90/config.cuh"

namespace fourge::gpu::sm90 {

struct TokenNote {
  float scale;
  int output_row;  // in a grouped product
};

template <class Config>
class NoteTaker {
 public:
  // note_of(token) gives a TokenNote.
  template <class NoteOf>
  FOURGE_DEVICE NoteTaker(const Product& product, Origin at, int end, const NoteOf& note_of) : at_(at), end_(end) {
#pragma unroll
    for (int i = 0; i < kRows / kWarp; ++i) rows_[i] = RowAffine(product, at.batch, weight_row(product, at.row, own(i)));
#pragma unroll
    for (int i = 0; i < kTokensPerLane; ++i) tokens_[i] = note_of(min(at.token + own(i), end - 1));
  }

  FOURGE_DEVICE void write(const Product& product, int parts, typename Config::Notes& notes) {
#pragma unroll
    for (int i = 0; i < kTokensPerLane; ++i) {
      if (own(i) < Config::kTokens) notes.token_scales[own(i)] = tokens_[i].scale;
      if constexpr (Config::kGrouped) notes.output_rows[own(i)] = tokens_[i].output_row;
    }
#pragma unroll
    for (int i = 0; i < kRows / kWarp; ++i) {
      notes.row_scales[own(i)] = rows_[i].scale();
      notes.biases[own(i)] = rows_[i].bias(product.bias.type);
    }
    if (lane_index() == 0) notes.origin = at_, notes.end = end_, notes.parts = parts;
  }

 private:
  static constexpr int kTokensPerLane = ceil_div(Config::kTokens, kWarp);
  static FOURGE_DEVICE int own(int i) { return i * kWarp + lane_index(); }

  Origin at_;
  int end_;
  TokenNote tokens_[kTokensPerLane];
  RowAffine rows_[kRows / kWarp];
};

}  // namespace fourge::gpu::sm90
