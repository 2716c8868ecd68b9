// Quantizes pieces. The quantizer, the norms and the product's epilogue all come here, so they give
// the same bytes.
#pragma once

#include "cpu/kernels/pieces.hpp"

namespace fourge::cpu::FOURGE_ISA {

// A global scale for each run, since a piece may hold parts of several rows.
struct alignas(64) RunGlobals : std::array<float, kLanes> {
  FOURGE_INLINE explicit RunGlobals(float for_all) : array() { store(data(), broadcast(for_all)); }
};

// For the types that compute a global scale from their values: NVFP4, FP8 and w4a8.
FOURGE_INLINE Peak peak_for(fourge_type type) {
  return Peak(type == FOURGE_W4A8 ? Peak::kOfAll : Peak::kOfFinite);
}
float global_scale_for(fourge_type type, uint32_t peak);

// Encodes kPiece values. `format` gives the 4-bit or 8-bit type, and the block.
void encode_piece(const float* piece, const fourge_tensor& format, const RunGlobals& globals,
                  EncodedPiece& encoded);
// Stores the codes and block scales of a span, which starts at the piece's element `first`.
void write_encoded(const EncodedPiece& encoded, int first, const fourge_tensor& t, const Span& span);

// Writes every `stride`-th block. It may change the piece.
void encode_int8(Piece& piece, int count, float global, Int8Block* blocks, int64_t stride);

// To a tensor of any quantized type, whose global scale is already there. It may change the piece.
void quantize_piece(Piece& piece, const fourge_tensor& t, const Span& span);

}  // namespace fourge::cpu::FOURGE_ISA
