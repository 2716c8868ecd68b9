// Block scales span more binades than FP8 or fp16 hold, so each weight row is multiplied through a
// window of them. The window starts at the bottom and moves up when a larger scale arrives, and the
// row's sums so far are scaled down to match. That needs no pass over the scales before the product.
#pragma once

#include <type_traits>

#include "cuda/elements.cuh"
#include "format/blocks.hpp"

namespace fourge::gpu {

// A window is named by `top`, the largest scale byte in it, and by whether it is `rough`.
struct WindowName {
  int top;
  bool rough;
};

// E4M3 holds a scale times 0.5, 1, 2 and 4 exactly or, with this gain, times 1.5, 3 and 6. The latter
// carry more of the weight, and every block's largest: the error is a third smaller.
inline constexpr float kRoughGain = 4.0F / 3;

// A policy says how windows are placed. Byte b is looked up at entry b + first_entry(), and true
// weights are 2^exponent(top) times larger. Only NVFP4 in FP8 has rough windows.
template <class Format, class Element>
struct Windows;

// 16-bit types hold every NVFP4 weight exactly, so one window has them all.
template <class Pair, int ExponentBits>
struct Windows<Nvfp4, SixteenBit<Pair, ExponentBits>> {
  static constexpr bool kMoves = false;
  static constexpr int kEntries = 256;
  static constexpr uint32_t kRoughBits = 0;

  static FOURGE_DEVICE int top_for(int /*byte*/) { return 255; }
  static FOURGE_DEVICE int first_entry(WindowName /*name*/) { return 0; }
  static FOURGE_DEVICE int exponent(int /*top*/) { return ExponentBits == 8 ? 8 : 7; }
  static FOURGE_DEVICE float entry_scale(int entry) {
    return E4M3::decode(entry) * power_of_two(-exponent(0));
  }
};

// For scales up to 7/16, up to 7, and any. Each keeps full precision for five binades or more below
// the row's largest scale.
template <>
struct Windows<Nvfp4, Fp8Element> {
  static constexpr bool kMoves = true;
  // While a row's scales are powers of two, its weights are exact. Any other scale makes it rough.
  static constexpr uint32_t kRoughBits = 0x87878787;
  static constexpr int kLow = 0x2E;
  static constexpr int kMiddle = 0x4E;
  static constexpr int kMiddleStart = kLow + 1;
  static constexpr int kTopStart = kMiddleStart + kMiddle + 1;
  static constexpr int kExactStart = kTopStart + 128;
  static constexpr int kEntries = kTopStart + 256;  // padding rows may hold any byte

  static FOURGE_DEVICE int top_for(int byte) { return byte <= kLow ? kLow : byte <= kMiddle ? kMiddle : 255; }
  static FOURGE_DEVICE int exponent(int top) { return top == kLow ? -7 : top == kMiddle ? -3 : 3; }

  // Exact windows use every eighth entry, so all three fit where only padding rows would look.
  static FOURGE_DEVICE int first_entry(WindowName name) {
    if (name.rough) return name.top == kLow ? 0 : name.top == kMiddle ? kMiddleStart : kTopStart;
    return kExactStart + (name.top == kLow ? 0 : name.top == kMiddle ? 1 : 2);
  }

  static FOURGE_DEVICE float entry_scale(int entry) {
    const bool rough = entry < kExactStart;
    const int level = !rough                 ? (entry - kExactStart) % 8
                      : entry < kMiddleStart ? 0
                      : entry < kTopStart    ? 1
                                             : 2;
    const WindowName name{level == 0 ? kLow : level == 1 ? kMiddle : 255, rough};
    return E4M3::decode(entry - first_entry(name)) * power_of_two(-exponent(name.top)) *
           (rough ? kRoughGain : 1);
  }
};

template <class Element>
struct Windows<Mxfp4, Element> {
  static constexpr bool kMoves = true;
  static constexpr int kEntries = 256;
  static constexpr uint32_t kRoughBits = 0;
  static constexpr int kHeadroom = 2;  // binades, so that most rows move only at their first step

  // Only a NaN scale reaches the top window.
  static FOURGE_DEVICE int top_for(int byte) {
    return byte == E8M0::kNan ? byte : min(byte + kHeadroom, 254);
  }
  static FOURGE_DEVICE int first_entry(WindowName name) { return kEntries - 1 - name.top; }
  static FOURGE_DEVICE int exponent(int top) { return top - 127 - Element::kTopExponent; }
  static FOURGE_DEVICE float entry_scale(int entry) {
    return entry <= kEntries / 2 ? 0 : power_of_two(entry - (kEntries - 1) + Element::kTopExponent);
  }
};

// Lives in shared memory.
template <class Format, class Element>
struct ScaleTable {
  using Policy = Windows<Format, Element>;
  typename Element::Entry entries[Policy::kEntries];

  // By the block's first `threads`, which must synchronise before a look-up.
  FOURGE_DEVICE void fill(int threads) {
    for (int i = threadIdx.x; i < Policy::kEntries; i += threads)
      entries[i] = Element::make_entry(Policy::entry_scale(i));
  }
};

// One weight row's window, the same in the four lanes that share the row. Scales come four to a word.
template <class Format, class Element>
class ScaleWindow {
 public:
  using Policy = Windows<Format, Element>;
  using Entry = typename Element::Entry;

  ScaleWindow() = default;
  FOURGE_DEVICE explicit ScaleWindow(const ScaleTable<Format, Element>& table)
      : table_(shared_address(&table)) {
    place({Policy::top_for(0), false});
  }

  [[nodiscard]] FOURGE_DEVICE bool misses(uint32_t scales) const {
    return (__vsetgtu4(scales, tops_) | (scales & rough_bits_)) != 0;
  }

  // Whether these scales alone take a row to the last window, which misses nothing. Most rows' first do.
  static constexpr bool kSettles = Policy::kRoughBits != 0;

  static FOURGE_DEVICE bool settles(uint32_t scales) {
    constexpr uint32_t kEachByte = 0x01010101;
    return __vsetgtu4(scales, Policy::kMiddle * kEachByte) != 0 && (scales & Policy::kRoughBits) != 0;
  }

  FOURGE_DEVICE void settle() { place({255, true}); }

  // Returns what the row's sums must be multiplied by.
  FOURGE_DEVICE float admit(int largest, uint32_t all_bits) {
    const int before = Policy::exponent(top());
    const bool roughens = (all_bits & rough_bits_) != 0;
    place({largest > top() ? Policy::top_for(largest) : top(), rough() || roughens});
    const int shift = before - Policy::exponent(top());
    return shift < -126 ? 0 : power_of_two(shift) * (roughens ? kRoughGain : 1);
  }

  [[nodiscard]] FOURGE_DEVICE Entry entry(uint32_t scales, int index) const {
    // A dot product extracts the byte, scales it and adds the base in one instruction.
    return read_shared<Entry>(__dp4a(scales, static_cast<uint32_t>(sizeof(Entry)) << 8 * index, origin_));
  }

  // `factor` times what undoes the window.
  [[nodiscard]] FOURGE_DEVICE float restore(float factor) const {
    if (std::is_same_v<Format, Mxfp4> && top() == E8M0::kNan) return float_of(kNanBits);
    const int exponent = Policy::exponent(top());
    return factor * (rough() ? 1 / kRoughGain : 1) * power_of_two(exponent / 2) *
           power_of_two(exponent - exponent / 2);
  }

 private:
  [[nodiscard]] FOURGE_DEVICE int top() const { return tops_ & 255; }

  [[nodiscard]] FOURGE_DEVICE bool rough() const { return rough_bits_ != Policy::kRoughBits; }

  FOURGE_DEVICE void place(WindowName name) {
    tops_ = name.top * 0x01010101U;
    rough_bits_ = name.rough ? 0 : Policy::kRoughBits;
    origin_ = table_ + Policy::first_entry(name) * static_cast<int>(sizeof(Entry));
  }

  uint32_t table_;
  uint32_t origin_;
  uint32_t tops_;
  uint32_t rough_bits_;  // that would make the window rough
};

// Sums in a tensor core's layout alternate between a lane's two rows, two tokens at a time.
FOURGE_DEVICE constexpr int row_of_sum(int index) { return index / 2 % 2; }

// For a lane's two rows.
template <class Window, int Words>
FOURGE_DEVICE bool misses_any(const Window (&windows)[2], const uint32_t (&scales)[2][Words]) {
  bool missed = false;
#pragma unroll
  for (int i = 0; i < 2 * Words; ++i) missed |= windows[i % 2].misses(scales[i % 2][i / 2]);
  return missed;
}

// By the whole warp, if any lane's windows miss a scale. That is rare after a row's first step.
template <class Window, int Words, int Count>
FOURGE_DEVICE void move_windows(Window (&windows)[2], const uint32_t (&scales)[2][Words],
                                float (&sums)[Count], bool has_sums = true) {
  // The hardware compares halves, not bytes, so each byte takes a turn at the top of a half.
  uint32_t largest[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * Words; ++i)
    largest[i % 2] = __vimax3_u16x2(largest[i % 2], scales[i % 2][i / 2], scales[i % 2][i / 2] << 8);
  uint32_t both =
      __vmaxu2(permute_bytes(largest[0], largest[1], 0x5410), permute_bytes(largest[0], largest[1], 0x7632));
  both = __vmaxu2(both, __shfl_xor_sync(kAllLanes, both, 1));
  both = __vmaxu2(both, __shfl_xor_sync(kAllLanes, both, 2));
  float factors[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    uint32_t bits = 0;
    if constexpr (Window::Policy::kRoughBits != 0) {
#pragma unroll
      for (const uint32_t word : scales[row]) bits |= word;
      bits |= __shfl_xor_sync(kAllLanes, bits, 1);
      bits |= __shfl_xor_sync(kAllLanes, bits, 2);
    }
    factors[row] = windows[row].admit(both >> (8 + 16 * row) & 255, bits);
  }
  if (!has_sums) return;
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] *= factors[row_of_sum(i)];
}

}  // namespace fourge::gpu
