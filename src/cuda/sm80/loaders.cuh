// How the mma.sync kernel reads its operands: weights straight into registers, tokens through
// shared memory. In each step of 128 columns, lane t of a quad owns columns 32t to 32t + 31.
//
// A loader works out its addresses when it is made, before the wait for the kernel ahead. Each
// fetch then takes the next of the warp's steps.
#pragma once

#include "cuda/configs.hpp"
#include "cuda/primitives.cuh"
#include "cuda/product.hpp"

namespace fourge::gpu::sm80 {

struct Steps {
  int first, stride;
};

// A group's 16 rows are those whose scales are adjacent in a tile: four runs of four, 32 rows apart.
FOURGE_DEVICE int row_in_group(uint32_t group, uint32_t quad, uint32_t half) {
  return group / 8 * 128 + group % 8 * 4 + quad / 2 + (quad % 2 * 2 + half) * 32;
}

// A lane's 32 weights in each of its two rows of a group, and a word of each row's scale tile.
struct WeightChunk {
  uint4 codes[2];
  uint2 scales;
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

template <class Format, int Groups, bool MayBeUnaligned>
class WeightLoader {
 public:
  FOURGE_DEVICE WeightLoader(const fourge_tensor& w, int batch, int first_group, Steps steps) {
    const bool wide_blocks = std::is_same_v<Format, Mxfp4> && w.block == 32;
    const int column = steps.first * kStep + 32 * lane_in_quad();
    const int block = wide_blocks ? column / 32 : column / 16;
#pragma unroll
    for (int i = 0; i < 2 * Groups; ++i) {
      const int row =
          min(row_in_group(first_group + i / 2, quad_index(), i % 2), static_cast<int>(w.rows) - 1);
      codes_[i / 2][i % 2] = row_codes(w, batch, row) + column / 2;
    }
    scales_ =
        row_scales(w, batch, row_in_group(first_group, quad_index(), 0)) + scale_offset(block - block % 4);
    selector_ = 0x4400 + block % 4 * 0x11 + (wide_blocks ? 0 : 0x10);
    columns_left_ = static_cast<int>(w.columns) - column;
    stride_ = steps.stride * kStep;
    scale_stride_ = steps.stride * (wide_blocks ? 1 : 2) * ScaleTile::kBytes;
    aligned_ = !MayBeUnaligned || has_aligned_codes(w);
#pragma unroll
    for (int i = 0; i < 2 * Groups; ++i) touch(codes_[i / 2][i % 2], columns_left_ > 0);
    touch(scales_, columns_left_ > 0);
  }

  // Past the rows' end the chunks keep what they held, and meet tokens of zero.
  FOURGE_DEVICE void fetch(WeightChunk (&chunks)[Groups]) {
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      const uint8_t* scales = scales_ + group * ScaleTile::row_offset(4);
      if (aligned_) {
        load(codes_[group][0], chunks[group].codes[0]);
        load(codes_[group][1], chunks[group].codes[1]);
        load(scales, chunks[group].scales);
      } else if (columns_left_ > 0) {
        // A row may end halfway through a chunk, and the scale after its last is padding.
        const int blocks = selector_ % 4 + columns_left_ / 16;
        for (int r = 0; r < 2; ++r)
          chunks[group].codes[r] = load_bytewise(codes_[group][r], columns_left_ / 2);
        chunks[group].scales = {load_bytewise(scales, min(blocks, 4)).x,
                                load_bytewise(scales + 4, min(blocks, 4)).x};
      }
      codes_[group][0] += stride_ / 2;
      codes_[group][1] += stride_ / 2;
    }
    scales_ += scale_stride_;
    columns_left_ -= stride_;
  }

  // The scales of the two halves of a row's chunk.
  [[nodiscard]] FOURGE_DEVICE uint32_t scales_of(const WeightChunk& chunk, int row) const {
    return permute_bytes(row == 0 ? chunk.scales.x : chunk.scales.y, 0, selector_);
  }

 private:
  // Not through the read-only path: the kernel before this one may have been writing the weights.
  FOURGE_DEVICE void load(const uint8_t* source, uint4& to) const {
    asm volatile(
        "{ .reg .pred p; setp.gt.s32 p, %5, 0; @p ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, "
        "%3}, [%4]; }"
        : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
        : "l"(source), "r"(columns_left_));
  }

  FOURGE_DEVICE void load(const uint8_t* source, uint2& to) const {
    asm volatile("{ .reg .pred p; setp.gt.s32 p, %3, 0; @p ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2]; }"
                 : "+r"(to.x), "+r"(to.y)
                 : "l"(source), "r"(columns_left_));
  }

  const uint8_t* codes_[Groups][2];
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
