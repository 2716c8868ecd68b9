// From a stage of weights to wgmma's register operand. A stage holds one step of the tile's rows.
//
// For each tile a consumer calls begin_tile(), then for each step open(), adjust() while no wgmma
// runs, and expand() for each round. restore() then undoes whatever scaled a row's sums.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "cuda/scale_window.cuh"
#include "cuda/sm90/tile.cuh"

namespace fourge::gpu::sm90 {

// The weights of a round's instructions. Each has a lane's rows in registers (0, 2) and (1, 3).
using Fragments = uint32_t[4 * kSlicesPerRound][4];

// For 4-bit weights. A quarter of a step is 64 columns, whose four scales make a word.
template <class Format, class Element>
class Decoder {
  using Window = ScaleWindow<Format, Element>;
  // The FP8 operand's order of K gives each lane of a quad its own quarter. 16-bit tokens are read as
  // the caller has them, so lane t takes byte t of every word of codes.
  static constexpr bool kOwnsQuarter = Element::kBytes == 1;
  static constexpr int kQuarters = kOwnsQuarter ? 1 : 4;

 public:
  static constexpr int kRounds = Element::kBytes;
  using Table = ScaleTable<Format, Element>;

  struct alignas(1024) Stage {
    uint8_t lines[1][kRows * kLineBytes];
    uint8_t scales[2][4 * ScaleTile::kBytes];  // the second only for a gate's second half
  };

  FOURGE_DEVICE explicit Decoder(const Product& product) : product_(product) {
#pragma unroll
    for (int r = 0; r < 2; ++r) codes_[r] = swizzled(own_row(product, r), 2 * first_quarter());
    pin(codes_);
  }

  FOURGE_DEVICE void begin_tile(const Table& table, const BandRows& band_rows) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t row = codes_[r] / kLineBytes;
      const uint32_t half = row / kHalfRows;
      scale_offsets_[r] =
          offsetof(Stage, scales) + (has_halves(product_) ? half * sizeof(Stage::scales[0]) : 0) +
          ScaleTile::row_offset(band_rows.of_half[half] + row % kHalfRows) + quarter_offset(first_quarter());
      windows_[r] = Window(table);
    }
    pin(scale_offsets_);
  }

  // Past the rows' end the stage holds padding or stale bytes, which are read as zero.
  FOURGE_DEVICE void open(uint32_t stage, int step) {
#pragma unroll
    for (int i = 0; i < 2 * kQuarters; ++i) {
      const uint32_t address = stage + scale_offsets_[i % 2] + quarter_offset(i / 2);
      scales_[i % 2][i / 2] = wide_blocks() ? permute_bytes(read_shared<uint16_t>(address), 0, 0x1100)
                                            : read_shared<uint32_t>(address);
    }
    const int columns_left = static_cast<int>(product_.w.columns) - step * kPackedStep;
    if (__builtin_expect(columns_left < kPackedStep, 0)) {
#pragma unroll
      for (int i = 0; i < 2 * kQuarters; ++i) {
        const int left = columns_left - 64 * (first_quarter() + i / 2);
        scales_[i % 2][i / 2] &= left >= 64 ? 0xFFFFFFFF : left > 0 ? 0xFFFF : 0;
      }
      pin(scales_);  // keeps this a branch
    }
    missed_ = Window::Policy::kMoves && __any_sync(kAllLanes, misses_any(windows_, scales_));
  }

  template <int Count>
  FOURGE_DEVICE void adjust(float (&sums)[Count], bool has_sums) {
    if (missed_) move_windows(windows_, scales_, sums, has_sums);
  }

  FOURGE_DEVICE void expand(uint32_t stage, int round, Fragments& out) const {
    constexpr int kChunks = 2 * Element::kBytes;  // of 32 codes, in a round
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int r = i % 2;
      const int chunk = round * kChunks + i / 2;
      // Stages are aligned, so the swizzle can be applied to the whole address.
      const auto codes = read_shared<uint4>((stage + codes_[r]) ^ (16 * chunk));
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const auto entry = windows_[r].entry(scales_[r][chunk / 2], chunk % 2 * 2 + word / 2);
        if constexpr (kOwnsQuarter) {
          auto& fragment = out[i / 2 * 4 + word];
          Element::expand_word(word_of(codes, word), entry, fragment[r], fragment[r + 2]);
        } else {
          const uint32_t byte = permute_bytes(word_of(codes, word), 0, 0x4440 + lane_in_quad());
          out[i / 2 * 2 + word / 2][r + word % 2 * 2] = Element::expand_byte(byte, entry);
        }
      }
    }
  }

  [[nodiscard]] FOURGE_DEVICE float restore(int row, float factor) const {
    return windows_[row].restore(factor);
  }

 private:
  static FOURGE_DEVICE int first_quarter() { return kOwnsQuarter ? lane_in_quad() : 0; }
  [[nodiscard]] FOURGE_DEVICE bool wide_blocks() const {
    return std::is_same_v<Format, Mxfp4> && product_.w.block == 32;
  }

  [[nodiscard]] FOURGE_DEVICE uint32_t quarter_offset(uint32_t quarter) const {
    return wide_blocks() ? quarter / 2 * ScaleTile::kBytes + quarter % 2 * 2 : quarter * ScaleTile::kBytes;
  }

  const Product& product_;
  uint32_t codes_[2];
  uint32_t scale_offsets_[2];
  uint32_t scales_[2][kQuarters];
  Window windows_[2];
  bool missed_;
};

// Weights of the tokens' own type. They go through registers too, since wgmma could not pair a
// gate's rows in shared memory.
template <class Element>
class Decoder<Dense, Element> {
 public:
  static constexpr int kRounds = 1;

  struct Table {
    FOURGE_DEVICE void fill(int /*threads*/) {}
  };

  struct alignas(1024) Stage {
    uint8_t lines[kSlicesPerRound][kRows * kLineBytes];
  };

  FOURGE_DEVICE explicit Decoder(const Product& product)
      : line_(swizzled(tile_row(product, lane_index() % 8, lane_index() / 8 % 2), lane_index() / 16)) {
    pin(line_);
  }

  FOURGE_DEVICE void begin_tile(const Table& /*table*/, const BandRows& /*band_rows*/) {}
  FOURGE_DEVICE void open(uint32_t /*stage*/, int /*step*/) {}

  template <int Count>
  FOURGE_DEVICE void adjust(float (&/*sums*/)[Count], bool /*has_sums*/) {}

  FOURGE_DEVICE void expand(uint32_t stage, int /*round*/, Fragments& out) const {
#pragma unroll
    for (int i = 0; i < 4 * kSlicesPerRound; ++i) {
      const uint32_t address = ((stage + line_) ^ (i % 4 * 32)) + i / 4 * kRows * kLineBytes;
      cute::SM75_U32x4_LDSM_N::copy(*static_cast<const cute::uint128_t*>(__cvta_shared_to_generic(address)),
                                    out[i][0], out[i][1], out[i][2], out[i][3]);
    }
  }

  [[nodiscard]] FOURGE_DEVICE float restore(int /*row*/, float factor) const { return factor; }

 private:
  uint32_t line_;
};

}  // namespace fourge::gpu::sm90
