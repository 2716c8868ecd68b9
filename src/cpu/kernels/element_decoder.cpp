#include "cpu/kernels/element_decoder.hpp"

#include <type_traits>

#include "cpu/kernels/elements.hpp"

namespace fourge::cpu::FOURGE_ISA {
namespace {

template <class Element>
constexpr int kPerWord = sizeof(uint32_t) / sizeof(Element);

// Each lane's index-th element.
template <class Element>
FOURGE_INLINE Floats values_in(Words words, int index) {
  if constexpr (std::is_same_v<Element, Fp32>) {
    return as_floats(words);
  } else if constexpr (std::is_same_v<Element, Bf16>) {
    return as_floats(index == 0 ? words << 16 : words & 0xFFFF0000);
  } else {
    const auto bits = bit_cast<std::array<uint32_t, kLanes>>(words >> (32 / kPerWord<Element> * index));
    std::array<float, kLanes> values;
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) {
      values[lane] = Element{static_cast<decltype(Element::bits)>(bits[lane])}.value();
    }
    return load<Floats>(&values);
  }
}

// Takes kLanes words from each of kLanes rows. Transposing before widening moves the fewest vectors.
template <class Element>
FOURGE_INLINE void decode_square(const Element* first, int64_t row_stride, Floats* weights) {
  Square square;
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) square[lane] = load<Words>(first + lane * row_stride);
  transpose(square);
  for (const Words words : square) {
#pragma GCC unroll 4
    for (int i = 0; i < kPerWord<Element>; ++i) *weights++ = values_in<Element>(words, i);
  }
}

}  // namespace

void ElementDecoder::decode(int64_t first_run, int runs, Chunk& chunk) const {
  const fourge_tensor& w = *w_;
  const int count = static_cast<int>(smaller<int64_t>(w.columns - first_run * kRun, int64_t{runs} * kRun));
  with_data(w, [&]<class Element>(const Element* data) {
    constexpr int kSquareColumns = kLanes * kPerWord<Element>;
    const Element* first = data + first_ + first_run * kRun * w.column_stride;
    int column = 0;
    for (; w.column_stride == 1 && lanes_ == kLanes && column + kSquareColumns <= count;
         column += kSquareColumns) {
      decode_square(first + column, w.row_stride, &chunk.weights[column]);
    }
    // Edges and other layouts. Column-major weights already have a row in each lane.
    for (; column < count; ++column) {
      std::array<float, kLanes> lanes{};
      const Element* from = first + column * w.column_stride;
      if (lanes_ == kLanes) {
        read_elements(from, w.row_stride, kLanes, lanes.data());
      } else {
        read_elements(from, w.row_stride, lanes_, lanes.data());
      }
      chunk.weights[column] = load<Floats>(&lanes);
    }
  });
  for (int column = count; column < runs * kRun; ++column) chunk.weights[column] = Floats{};
  if (is_plain(w.type)) return;
  ChunkScales scales;
  scales_.decode(first_run, runs, scales);
  for (int run = 0; run < runs; ++run) {
    for (int i = 0; i < kRun; ++i) chunk.weights[run * kRun + i] *= scales[run];
  }
}

}  // namespace fourge::cpu::FOURGE_ISA
