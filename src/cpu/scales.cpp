#include "cpu/scales.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/threads.hpp"

namespace fourge::cpu {
namespace {

// Calls copy(tiled, linear_index, count) for each run of scales that is adjacent in both layouts.
template <class Copy>
void for_each_run(const fourge_context& context, const fourge_tensor& t, const Copy& copy) {
  const int64_t blocks = blocks_per_row(t);
  const int64_t whole = blocks - blocks % ScaleTile::kBlocks;
  for_each_task(context, {t.batches * t.rows, blocks}, [&](int64_t index) {
    uint8_t* tiled = row_scales(t, index / t.rows, index % t.rows);
    for (int64_t block = 0; block < whole; block += ScaleTile::kBlocks) {
      copy(tiled + scale_offset(block), index * blocks + block, ScaleTile::kBlocks);
    }
    if (whole < blocks) copy(tiled + scale_offset(whole), index * blocks + whole, blocks - whole);
  });
}

}  // namespace

void clear_scale_padding(const fourge_tensor& tensor) {
  const int64_t tiles = scale_tiles_per_row(tensor);
  const int64_t whole_tiles = blocks_per_row(tensor) / ScaleTile::kBlocks;
  for (int64_t batch = 0; batch < tensor.batches && tiles > 0; ++batch) {
    for (int64_t row = 0; row < tensor.rows; row += ScaleTile::kRows) {
      const int64_t kept = row + ScaleTile::kRows <= tensor.rows ? whole_tiles : 0;
      std::memset(row_scales(tensor, batch, row) + kept * ScaleTile::kBytes, 0,
                  (tiles - kept) * ScaleTile::kBytes);
    }
  }
}

void prepare_scales(const fourge_output& out) {
  const fourge_tensor& t = out.tensor;
  if (!has_block_scales(t.type)) return;
  clear_scale_padding(t);
  if (out.global_scale_given == 0 && t.type != FOURGE_NVFP4 && t.global_scale != nullptr) {
    std::fill_n(t.global_scale, global_scale_count(t), 1.0F);
  }
}

void copy_scales_to_tiles(const fourge_context& context, const uint8_t* linear, const fourge_tensor& tensor) {
  for_each_run(context, tensor,
               [&](uint8_t* tiled, int64_t at, size_t count) { std::memcpy(tiled, linear + at, count); });
}

void copy_scales_from_tiles(const fourge_context& context, const fourge_tensor& tensor, uint8_t* linear) {
  for_each_run(context, tensor, [&](const uint8_t* tiled, int64_t at, size_t count) {
    std::memcpy(linear + at, tiled, count);
  });
}

}  // namespace fourge::cpu
