#include "cuda/sm80/grouped.cuh"
#include "cuda/sm80/pairs.cuh"

namespace fourge::gpu::sm80 {

template void launch_pairs<FOURGE_FP16>(const Queue&, const Projection&, const PairProduct&, bool);
template void launch_grouped<FOURGE_FP16>(const Queue&, const Projection&, const GroupedProduct&);

}  // namespace fourge::gpu::sm80
