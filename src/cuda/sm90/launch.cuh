#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/sm90/host.hpp"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/product.hpp"

namespace fourge::gpu::sm90 {

template <fourge_type Operand>
void launch_product(const Queue& queue, const Plan& plan, const Product& product, char* workspace) {
  with_config_and_format<true>(plan.config, product.w.type, [&]<int Index, class Format>() {
    using Kernel = Config<Index, Format, ElementOf<Operand>>;
    constexpr int kSharedBytes = sizeof(typename Kernel::Shared);
    static_assert((kSharedBytes + 1024) * Kernel::kBlocksPerSm <= 228 * 1024);
    const bool copies_output = product.out.type != FOURGE_FP32 && can_map(product.out);
    const Parameters parameters{map_lines(product.x, Kernel::kTokens / Kernel::kCluster),
                                map_lines(product.w, kRows),
                                copies_output ? map_lines(product.out, Kernel::kOutputTokens) : CUtensorMap{},
                                product,
                                plan.schedule,
                                {reinterpret_cast<float4*>(workspace + plan.workspace.partial_sums),
                                 reinterpret_cast<uint64_t*>(workspace + plan.workspace.flags), fresh_flag()},
                                plan.prefetch_steps,
                                copies_output};
    queue.launch(
        product_kernel<Kernel>,
        {dim3(plan.schedule.workers * Kernel::kCluster), Kernel::kThreads, kSharedBytes, Kernel::kCluster},
        parameters);
  });
}

}  // namespace fourge::gpu::sm90
