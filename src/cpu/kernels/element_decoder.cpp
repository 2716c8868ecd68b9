#include "cpu/kernels/element_decoder.hpp"

#include "cpu/kernels/elements.hpp"

namespace fourge::cpu::FOURGE_ISA {
namespace {

template <class Element>
constexpr int kPerWord = sizeof(uint32_t) / sizeof(Element);

// Takes kLanes words from each of kLanes rows. Transposing before widening moves the fewest vectors.
template <class Element>
FOURGE_INLINE void decode_square(const Element* first, int64_t row_stride, Floats* weights) {
  for (const Words words : load_columns<kLanes>(first, row_stride * static_cast<int64_t>(sizeof(Element)))) {
#pragma GCC unroll 4
    for (int i = 0; i < kPerWord<Element>; ++i)
      *weights++ = values_of<Element>(words >> (32 / kPerWord<Element> * i));
  }
}

}  // namespace

void ElementDecoder::decode(int64_t first_run, int runs, Chunk& weights) const {
  const fourge_tensor& w = *w_;
  const int count = static_cast<int>(smaller<int64_t>(w.columns - first_run * kRun, int64_t{runs} * kRun));
  with_data(w, [&]<class Element>(const Element* data) {
    constexpr int kSquareColumns = kLanes * kPerWord<Element>;
    const Element* first = data + first_ + first_run * kRun * w.column_stride;
    int column = 0;
    for (; w.column_stride == 1 && lanes_ == kLanes && column + kSquareColumns <= count;
         column += kSquareColumns) {
      decode_square(first + column, w.row_stride, &weights[column]);
    }
    // Column-major weights already have a row in each lane.
    for (; w.row_stride == 1 && lanes_ == kLanes && column < count; ++column) {
      weights[column] = load_values(first + column * w.column_stride);
    }
    for (; column < count; ++column) {
      std::array<Element, kLanes> lanes{};
      for (int lane = 0; lane < lanes_; ++lane)
        lanes[lane] = first[lane * w.row_stride + column * w.column_stride];
      weights[column] = load_values(lanes.data());
    }
  });
  for (int column = count; column < runs * kRun; ++column) weights[column] = Floats{};
  if (is_plain(w.type)) return;
  const ChunkScales scales =
      is_fp8(w.type) ? scales_.without_blocks() : scales_.decode(scales_.read(first_run));
  for (int run = 0; run < runs; ++run) {
    for (int i = 0; i < kRun; ++i) weights[run * kRun + i] *= scales[run];
  }
}

}  // namespace fourge::cpu::FOURGE_ISA
