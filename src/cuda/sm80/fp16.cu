#include "cuda/sm80/kernel.cuh"

namespace fourge::gpu::sm80 {

template void launch_product<FOURGE_FP16>(const Queue&, const Plan&, Product, char*);

}
