#include "cuda/sm90/grouped/kernel.cuh"

namespace fourge::gpu::sm90 {

template void launch_grouped<FOURGE_FP8>(const Queue&, const Projection&, const GroupedProduct&);

}
