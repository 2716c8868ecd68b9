// From a stage of 4-bit weights to wgmma's register operand.
//
// A decoder reads a step's scales at once, then a chunk at a time, which it expands an instruction at a time.
#pragma once

#include "cuda/sm90/config.cuh"

namespace fourge::gpu::sm90 {

// One instruction's weights. A lane's rows are in registers (0, 2) and (1, 3).
using Fragment = uint32_t[4];

// Of the tile, the first of a lane's two rows; the second is 8 further on.
FOURGE_DEVICE int own_row() { return threadIdx.x / kWarp * 16 + quad_index(); }

// Reads a lane's rows, from a given quarter of the step on. A quarter is 64 columns.
template <class Format>
class StageReader {
 public:
  FOURGE_DEVICE StageReader(const fourge_tensor& w, int quarter)
      : codes_(swizzled(own_row(), 2 * quarter)),
        scales_(offsetof(WeightStage, scales) + ScaleTile::row_offset(own_row()) +
                scale_offset(wide_blocks(w) ? 2 * quarter : 4 * quarter)),
        quarter_(quarter) {
    pin(codes_);
    pin(scales_);
  }

  // 32 codes. Stages are aligned, so the swizzle can be applied to the whole address.
  [[nodiscard]] FOURGE_DEVICE uint4 codes(uint32_t stage, int row, int chunk) const {
    return read_shared<uint4>(((stage + codes_) ^ (16 * chunk)) + row * 8 * kLineBytes);
  }

  // A word has the scales of a quarter's four runs of 16. They are zero past the row's end, where the
  // stage holds padding or stale bytes.
  template <int Quarters>
  FOURGE_DEVICE void scales(const fourge_tensor& w, uint32_t stage, int step,
                            uint32_t (&words)[2][Quarters]) const {
#pragma unroll
    for (int i = 0; i < 2 * Quarters; ++i) {
      const uint32_t row = stage + scales_ + i % 2 * ScaleTile::row_offset(8);
      words[i % 2][i / 2] =
          wide_blocks(w) ? permute_bytes(read_shared<uint16_t>(row + scale_offset(i / 2 * 2)), 0, 0x1100)
                         : read_shared<uint32_t>(row + scale_offset(i / 2 * 4));
    }
    const int columns_left = static_cast<int>(w.columns) - step * kStep;
    if (__builtin_expect(columns_left >= kStep, 1)) return;
#pragma unroll
    for (int i = 0; i < 2 * Quarters; ++i) {
      const int left = columns_left - 64 * (quarter_ + i / 2);
      words[i % 2][i / 2] &= left >= 64 ? 0xFFFFFFFF : left > 0 ? 0xFFFF : 0;
      pin(words[i % 2][i / 2]);  // keeps this a branch
    }
  }

 private:
  static FOURGE_DEVICE bool wide_blocks(const fourge_tensor& w) {
    return std::is_same_v<Format, Mxfp4> && w.block == 32;
  }

  uint32_t codes_;
  uint32_t scales_;
  int quarter_;
};

// 32 weights of each of a lane's rows, and the entries of their two scales.
template <class Element>
struct WeightChunk {
  uint4 codes[2];
  typename Element::Entry entries[2][2];
};

template <class Format, class Element, int Quarters>
class ChunkReader : public StageReader<Format> {
 public:
  using Scales = uint32_t[2][Quarters];
  using Chunk = WeightChunk<Element>;
  using StageReader<Format>::StageReader;

  template <class Window>
  FOURGE_DEVICE Chunk read(uint32_t stage, const Scales& scales, const Window (&windows)[2], int index) const {
    Chunk chunk;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      chunk.codes[r] = this->codes(stage, r, index);
      chunk.entries[r][0] = windows[r].entry(scales[r][index / 2], index % 2 * 2);
      chunk.entries[r][1] = windows[r].entry(scales[r][index / 2], index % 2 * 2 + 1);
    }
    return chunk;
  }
};

template <class Format, class Element>
struct Decoder;

// The operand's order of K gives each lane a quarter of the step: four whole blocks.
template <class Format>
struct Decoder<Format, Fp8Element> : ChunkReader<Format, Fp8Element, 1> {
  static constexpr int kInstructionsPerChunk = 4;

  FOURGE_DEVICE explicit Decoder(const fourge_tensor& w) : ChunkReader<Format, Fp8Element, 1>(w, lane_in_quad()) {}

  static FOURGE_DEVICE void expand(const WeightChunk<Fp8Element>& chunk, int word, Fragment& out) {
#pragma unroll
    for (int r = 0; r < 2; ++r) Fp8Element::expand_word(word_of(chunk.codes[r], word), chunk.entries[r][word / 2], out[r], out[r + 2]);
  }
};

// Tokens are read as the caller has them, so lane t of a quad takes byte t of every word of codes.
template <class Format, class Element>
  requires(Element::kBytes == 2)
struct Decoder<Format, Element> : ChunkReader<Format, Element, 4> {
  static constexpr int kInstructionsPerChunk = 2;

  FOURGE_DEVICE explicit Decoder(const fourge_tensor& w) : ChunkReader<Format, Element, 4>(w, 0) {}

  static FOURGE_DEVICE void expand(const WeightChunk<Element>& chunk, int block, Fragment& out) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t byte = permute_bytes(word_of(chunk.codes[i % 2], 2 * block + i / 2), 0, 0x4440 + lane_in_quad());
      out[i] = Element::expand_byte(byte, chunk.entries[i % 2][block]);
    }
  }
};

}  // namespace fourge::gpu::sm90
