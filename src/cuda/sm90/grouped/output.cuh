// A warpgroup's results, on their way to the rows that the tile's notes name. Those rows are aligned, and
// padded to whole runs.
#pragma once

#include "cuda/sm90/grouped/queue.cuh"
#include "cuda/sm90/staging.cuh"

namespace fourge::gpu::sm90 {

// As Output.
template <class Config>
class ScatteredOutput {
  using Notes = typename Config::Notes;

 public:
  FOURGE_DEVICE ScatteredOutput(const GroupedParameters& parameters, typename Config::Shared& shared)
      : product_(parameters.product), staging_(shared) {}

  template <int Count>
  FOURGE_DEVICE void store(Place at, const float (&values)[Count], const Notes& notes) {
    constexpr int kPerToken = Count / (Config::kOutputTokens / 4);
    constexpr int kChunks = 4 * kPerToken;
    const fourge_tensor& out = product_.out.tensor;
    if (out.type == FOURGE_FP32) return staging_.put_floats(values);
    const uint32_t buffer = shared_address(staging_.put_sixteen_bit(out.type, values));
    const int chunk = threadIdx.x % kChunks;
    const int column = at.column + 8 * chunk;
    const int* rows = notes.output_rows + (at.row - notes.origin.token);
    const int tokens = column < out.columns ? notes.end - at.row : 0;
    synchronize_warpgroup();
#pragma unroll
    for (int first = 0; first < Config::kOutputTokens; first += kWarpgroup / kChunks) {
      const int token = first + threadIdx.x % kWarpgroup / kChunks;
      const uint4 bytes = Config::Element::kBytes == 2 && product_.pairs_output
                              ? paired_chunk<kPerToken>(buffer, token, chunk)
                              : read_shared<uint4>(buffer + Staging<Config>::template chunk_offset<kPerToken>(token, chunk));
      auto* row = static_cast<uint16_t*>(out.data) + uint64_t{narrow(rows[token])} * narrow(out.row_stride);
      if (token < tokens) *reinterpret_cast<uint4*>(row + column) = bytes;
    }
  }

  FOURGE_DEVICE void flush(Place at, bool gated, const Notes& notes) {
    const fourge_tensor& out = product_.out.tensor;
    if (out.type != FOURGE_FP32) return;
    staging_.for_each_run(gated, [&](int token, int column, const Run& run) {
      if (at.row + token >= notes.end || at.column + column >= out.columns) return;
      const Place to{0, notes.output_rows[at.row + token - notes.origin.token], at.column + column};
#pragma unroll
      for (int i = 0; i < kRun; i += 4)
        reinterpret_cast<float4*>(PackedRun<uint32_t>::address(out, to))[i / 4] = {run[i], run[i + 1], run[i + 2], run[i + 3]};
    });
  }

 private:
  // A chunk of PairedOrder has two values from each of the four that hold its 32 columns.
  template <int PerToken>
  static FOURGE_DEVICE uint4 paired_chunk(uint32_t buffer, int token, int chunk) {
    const auto word = [&](int i) {
      const uint32_t address = buffer + Staging<Config>::template chunk_offset<PerToken>(token, chunk / 4 * 4 + i) + chunk % 4 / 2 * 4;
      return permute_bytes(read_shared<uint32_t>(address), read_shared<uint32_t>(address + 8), chunk % 2 == 0 ? 0x5410 : 0x7632);
    };
    return {word(0), word(1), word(2), word(3)};
  }

  const GroupedProduct& product_;
  Staging<Config> staging_;
};

}  // namespace fourge::gpu::sm90
