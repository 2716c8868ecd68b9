// How the mma.sync kernel reads its operands: weights straight into registers, tokens through
// shared memory. In each step of 128 columns, lane t of a quad owns columns 32t to 32t + 31.
//
// A loader works out its addresses when it is made, before the wait for the kernel ahead. Each
// fetch then takes the next of the warp's steps.
#pragma once

#include "cuda/sm80/tile.cuh"

namespace fourge::gpu::sm80 {

struct Steps {
  int first, stride;
};

// A lane's 32 weights in each of its two rows of a group, and two bytes of each row's scales.
struct WeightChunk {
  uint4 codes[2];
  uint32_t scales[2];
};

// Also keeps ptxas from putting off the address's arithmetic until after the wait.
FOURGE_DEVICE void touch(const void* address, bool valid) {
  if (valid) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Up to 16 bytes from any address, and zeros after them.
static __device__ __noinline__ uint4 load_bytewise(const uint8_t* source, int count) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) words[i / 4] |= i < count ? source[i] << 8 * (i % 4) : 0;
  return {words[0], words[1], words[2], words[3]};
}

template <class Config>
class WeightLoader {
  static constexpr int kGroups = Config::kRowGroups;

 public:
  FOURGE_DEVICE WeightLoader(const Product& product, int batch, int first_group, Steps steps) {
    const fourge_tensor& w = product.w;
    const bool wide_blocks = kMayBeWide && w.block == 32;
    const uint32_t column = steps.first * kStep + 32 * lane_in_quad();
    const uint32_t block = wide_blocks ? column / 32 : column / 16;
    const uint32_t band_bytes = static_cast<uint32_t>(scale_tiles_per_row(w)) * ScaleTile::kBytes;
    codes_ = row_codes(w, batch, 0) + column / 2;
    scales_ = row_scales(w, batch, 0) + scale_offset(block & ~1U);
    selector_ = wide_blocks ? 0x4400 + block % 2 * 0x11 : 0x4410;
    columns_left_ = static_cast<int>(w.columns - column);
    stride_ = steps.stride * kStep;
    scale_stride_ = steps.stride * (wide_blocks ? 1 : 2) * ScaleTile::kBytes;
    aligned_ = Config::kSplitsK || has_aligned_codes(w);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const uint32_t row = Config::weight_row(product, first_group + i / 2, quad_index(), i % 2);
      rows_[i] = {row * (static_cast<uint32_t>(w.columns) / 16), row / ScaleTile::kRows * band_bytes + ScaleTile::row_offset(row % ScaleTile::kRows)};
      touch(codes_of(i), columns_left_ > 0);
      touch(scales_ + rows_[i].scales, columns_left_ > 0);
    }
  }

  // Past the rows' end the chunks keep what they held, and meet tokens of zero.
  FOURGE_DEVICE void fetch(WeightChunk (&chunks)[kGroups]) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      WeightChunk& chunk = chunks[i / 2];
      if (aligned_) {
        load(codes_of(i), chunk.codes[i % 2]);
        load(scales_ + rows_[i].scales, chunk.scales[i % 2]);
      } else if (columns_left_ > 0) {
        // A row may end halfway through a chunk, and the scale after its last is padding.
        chunk.codes[i % 2] = load_bytewise(codes_of(i), columns_left_ / 2);
        chunk.scales[i % 2] = load_bytewise(scales_ + rows_[i].scales, min(columns_left_ / 16, 2)).x;
      }
    }
    codes_ += stride_ / 2;
    scales_ += scale_stride_;
    columns_left_ -= stride_;
  }

  // The scales of the two halves of a row's chunk.
  [[nodiscard]] FOURGE_DEVICE uint32_t scales_of(const WeightChunk& chunk, int row) const {
    return kMayBeWide ? permute_bytes(chunk.scales[row], 0, selector_) : chunk.scales[row];
  }

 private:
  static constexpr bool kMayBeWide = std::is_same_v<typename Config::Format, Mxfp4>;

  // Offsets within the matrix, to save registers: codes in units of 8 bytes, scales in bytes.
  struct Row {
    uint32_t codes, scales;
  };

  [[nodiscard]] FOURGE_DEVICE const uint8_t* codes_of(int row) const { return codes_ + uint64_t{rows_[row].codes} * 8; }

  // Not through the read-only path: the kernel before this one may have been writing the weights.
  FOURGE_DEVICE void load(const uint8_t* source, uint4& to) const {
    asm volatile(
        "{ .reg .pred p; setp.gt.s32 p, %5, 0; @p ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, "
        "%3}, [%4]; }"
        : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
        : "l"(source), "r"(columns_left_));
  }

  FOURGE_DEVICE void load(const uint8_t* source, uint32_t& to) const {
    asm volatile("{ .reg .pred p; setp.gt.s32 p, %2, 0; @p ld.global.u16 %0, [%1]; }" : "+r"(to) : "l"(source), "r"(columns_left_));
  }

  Row rows_[2 * kGroups];
  const uint8_t* codes_;
  const uint8_t* scales_;
  uint32_t selector_;
  int columns_left_;
  uint32_t stride_;
  uint32_t scale_stride_;
  bool aligned_;
};

// The stages of a tile's tokens, shared by a team: the `Threads` that multiply the same columns.
template <int Tokens, int Threads>
class TokenLoader {
  static constexpr int kTokenBytes = kStep * 2;
  static constexpr int kChunks = kTokenBytes / 16;
  static constexpr int kAtOnce = Threads / kChunks;

 public:
  FOURGE_DEVICE TokenLoader(const fourge_tensor& x, int batch, int first_token, Steps steps,
                            void* team_memory) {
    const int token = threadIdx.x % Threads / kChunks;
    const int chunk = threadIdx.x % kChunks;
    const int column = steps.first * kStep + 8 * chunk;
    source_ = static_cast<const uint16_t*>(x.data) + element_index(x, batch, first_token + token, column);
    target_ = shared_address(team_memory) + offset(token, chunk);
#pragma unroll
    for (int word = 0; word < 4; ++word)
      reads_[word] = shared_address(team_memory) + offset(quad_index() % Tokens, 4 * lane_in_quad() + word);
    tokens_left_ = static_cast<int>(x.rows) - first_token - token;
    columns_left_ = static_cast<int>(x.columns) - column;
    stride_ = steps.stride * kStep;
    touch(source_, columns_left_ > 0 && tokens_left_ > 0);
    pin(target_);
    pin(reads_);
  }

  // Starts a copy, with zeros for what lies outside x.
  FOURGE_DEVICE void fetch(const fourge_tensor& x, int stage) {
#pragma unroll
    for (int token = 0; token < Tokens; token += kAtOnce) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target_ + (stage * Tokens + token) *
                                                                                       kTokenBytes),
                   "l"(source_ + token * x.row_stride),
                   "r"(columns_left_ > 0 && token < tokens_left_ ? 16 : 0)
                   : "memory");
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    source_ += stride_;
    columns_left_ -= stride_;
  }

  // Until all but the `Pending` latest copies have arrived.
  template <int Pending>
  FOURGE_DEVICE void wait() const {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
    synchronize();
  }

  FOURGE_DEVICE void synchronize() const { Threads == kWarp ? __syncwarp() : __syncthreads(); }

  // Eight of the lane's 32 columns, for its quad's token in a group of eight.
  [[nodiscard]] FOURGE_DEVICE uint4 read(int stage, int eight, int word) const {
    return read_shared<uint4>(reads_[word] + (stage * Tokens + 8 * eight) * kTokenBytes);
  }

 private:
  // Two quads read at once; the swizzle gives their eight lanes different banks.
  static FOURGE_DEVICE int offset(int token, int chunk) {
    return token * kTokenBytes + (chunk ^ (chunk / 8 * 2) ^ (token & 1)) * 16;
  }

  const uint16_t* source_;
  uint32_t target_;
  uint32_t reads_[4];
  int tokens_left_;
  int columns_left_;
  uint32_t stride_;
};

}  // namespace fourge::gpu::sm80
