#include "cuda/sm90/launch.cuh"

namespace fourge::gpu::sm90 {

template void launch_product<FOURGE_FP8>(const Queue&, const Plan&, const Product&, char*);

}
