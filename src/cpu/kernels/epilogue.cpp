#include "cpu/kernels/epilogue.hpp"

#include "cpu/kernels/elements.hpp"
#include "cpu/kernels/encoders.hpp"

namespace fourge::cpu::FOURGE_ISA {
namespace {

// One token's part of a tile.
struct alignas(64) Line : std::array<float, Tile::kRows> {};

FOURGE_INLINE Span span_of(const Tile& tile, int token) {
  return {tile.batch, tile.first_token + token, tile.first_row, tile.rows};
}

void apply_alpha_and_bias(const fourge_linear_args& args, const Tile& tile, TileValues& sums) {
  Line bias{};
  if (args.bias.type != FOURGE_NONE) {
    read_span(args.bias, {args.bias.batches == 1 ? 0 : tile.batch, 0, tile.first_row, tile.rows},
              bias.data());
  }
  const float alpha = args.alpha;
  for (int token = 0; token < tile.tokens; ++token) {
    float* line = sums.of_token(token);
    for (int i = 0; i < Tile::kRows; i += kLanes) {
      store(line + i, alpha * load<Floats>(line + i) + load<Floats>(&bias[i]));
    }
  }
}

// Leaves the gate's columns in the first tile and up's in the second, or the reverse if up is first.
void deinterleave(const GatedTiles& tiles, bool up_first, std::array<TileValues, 2>& values) {
  std::array<uint8_t, size_t{2} * Tile::kRows> sources;
  for (int column = 0; column < Tile::kRows; ++column) {
    const GateRows rows = tiles.rows_of(column);
    sources[column] = up_first ? rows.up : rows.gate;
    sources[Tile::kRows + column] = up_first ? rows.gate : rows.up;
  }
  if (sources[Tile::kRows] == Tile::kRows) return;
  for (int token = 0; token < tiles[0].tokens; ++token) {
    std::array<float, size_t{2} * Tile::kRows> mixed;
    store(&mixed[0], load<Line>(values[0].of_token(token)));
    store(&mixed[Tile::kRows], load<Line>(values[1].of_token(token)));
    for (int half = 0; half < 2; ++half) {
      float* line = values[half].of_token(token);
      for (int i = 0; i < Tile::kRows; ++i) line[i] = mixed[sources[half * Tile::kRows + i]];
    }
  }
}

void add_residual(const fourge_linear_args& args, const Tile& tile, TileValues& results) {
  const fourge_tensor& residual = args.residual;
  const fourge_tensor& gates = args.residual_gate;
  // Successive tokens that share a row of the gate.
  const int64_t sharing =
      gates.type == FOURGE_NONE ? 0 : residual.batches * residual.rows / (gates.batches * gates.rows);
  Line addend{};
  Line gate;
  for (float& value : gate) value = 1;
  with_plain_data(residual, [&](const auto* data) {
    int64_t next_gate = sharing == 0 ? tile.tokens : 0;
    for (int token = 0; token < tile.tokens; ++token) {
      const Span span = span_of(tile, token);
      if (token == next_gate) {
        const RowIndex index = broadcast_row(gates, residual, span.batch, span.row);
        read_span(gates, {index.batch, index.row, span.column, span.count}, gate.data());
        next_gate += sharing - (span.batch * residual.rows + span.row) % sharing;
      }
      read_elements(data + element_index(residual, span.batch, span.row, span.column), residual.column_stride,
                    span.count, addend.data());
      float* line = results.of_token(token);
      for (int i = 0; i < Tile::kRows; i += kLanes) {
        store(line + i, load<Floats>(&addend[i]) + load<Floats>(&gate[i]) * load<Floats>(line + i));
      }
    }
  });
}

void raise_amax(float* amax, const Tile& tile, TileValues& results) {
  std::array<uint32_t, Tile::kRows> wanted;
  for (int i = 0; i < Tile::kRows; ++i) wanted[i] = i < tile.rows ? ~0U : 0;
  Peak peak(Peak::kOfAll);
  for (int token = 0; token < tile.tokens; ++token) {
    for (int i = 0; i < Tile::kRows; i += kLanes) {
      peak.add(load<Words>(results.of_token(token) + i) & load<Words>(&wanted[i]));
    }
  }
  raise_atomically(amax, float_of(peak.bits()));
}

// Goes along whichever way the output's elements are adjacent.
void write_plain(const fourge_tensor& out, const Tile& tile, TileValues& values) {
  with_plain_data(out, [&]<class Element>(Element* data) {
    Element* first = data + element_index(out, tile.batch, tile.first_token, tile.first_row);
    const int64_t row_stride = out.row_stride;
    const int64_t column_stride = out.column_stride;
    if (row_stride == 1 && tile.tokens >= kLanes) {
      std::array<float, Tile::kMaxTokens> column;
      for (int i = 0; i < tile.rows; ++i) {
        for (int token = 0; token < tile.tokens; ++token) column[token] = values.of_token(token)[i];
        write_elements(column.data(), tile.tokens, first + i * column_stride, 1);
      }
      return;
    }
    for (int token = 0; token < tile.tokens; ++token) {
      write_elements(values.of_token(token), tile.rows, first + token * row_stride, column_stride);
    }
  });
}

// The lines of several tokens make one piece, so that the encoder's lanes are all busy.
void write_quantized(const fourge_output& out, const Tile& tile, TileValues& results) {
  constexpr int kTokensPerPiece = kPiece / Tile::kRows;
  constexpr int kRunsPerLine = Tile::kRows / kRun;
  static_assert(Tile::kMaxTokens % kTokensPerPiece == 0);
  const fourge_tensor t = out.tensor;  // a copy, which stores of bytes cannot change
  const int spare_lines = round_up(tile.tokens, kTokensPerPiece) - tile.tokens;
  memset(results.of_token(tile.tokens), 0, spare_lines * sizeof(Line));
  for (int first = 0; first < tile.tokens; first += kTokensPerPiece) {
    const int tokens = smaller(tile.tokens - first, kTokensPerPiece);
    RunGlobals globals(global_scale(t, tile.batch, tile.first_token + first));
    for (int run = 0; t.global_scope == FOURGE_PER_ROW && run < tokens * kRunsPerLine; ++run) {
      globals[run] = global_scale(t, tile.batch, tile.first_token + first + run / kRunsPerLine);
    }
    round_piece(out.rounding, results.of_token(first));
    EncodedPiece encoded;
    encode_pieces(results.of_token(first), 1, out.tensor, globals, &encoded);
    for (int i = 0; i < tokens; ++i) {
      with_usual_count<Tile::kRows>(
          span_of(tile, first + i), [&](Span span) __attribute__((always_inline)) {
            write_encoded(encoded, i * Tile::kRows, t, span);
          });
    }
  }
}

// What follows the activation.
void write_results(const fourge_linear_args& args, const Tile& tile, TileValues& results) {
  if (args.residual.type != FOURGE_NONE) add_residual(args, tile, results);
  if (args.amax != nullptr) raise_amax(args.amax, tile, results);
  if (is_plain(args.out.tensor.type)) return write_plain(args.out.tensor, tile, results);
  write_quantized(args.out, tile, results);
}

}  // namespace

void finish_tile(const fourge_linear_args& args, const Tile& tile, TileValues& sums) {
  apply_alpha_and_bias(args, tile, sums);
  const int count = tile.tokens * Tile::kRows;
  with_activation(args.activation, [&](auto activation) {
    for (int i = 0; i < count; ++i) sums[i] = activation(sums[i]);
  });
  write_results(args, tile, sums);
}

void finish_gated_tile(const fourge_linear_args& args, const Tile& result, const GatedTiles& tiles,
                       std::array<TileValues, 2>& sums) {
  for (int half = 0; half < 2 && tiles[half].rows > 0; ++half) {
    apply_alpha_and_bias(args, tiles[half], sums[half]);
    if (args.preactivation.type != FOURGE_NONE) write_plain(args.preactivation, tiles[half], sums[half]);
  }
  const fourge_gate options = args.gate;
  const bool up_first = options.up_first != 0;
  deinterleave(tiles, up_first, sums);
  TileValues& gate = sums[up_first ? 1 : 0];
  const TileValues& up = sums[up_first ? 0 : 1];
  const int count = result.tokens * Tile::kRows;
  const auto apply = [&](auto activation) {
    for (int i = 0; i < count; ++i) gate[i] = apply_gate(options, activation, gate[i], up[i]);
  };
  with_activation(args.activation, apply, options.alpha);
  write_results(args, result, gate);
}

}  // namespace fourge::cpu::FOURGE_ISA
