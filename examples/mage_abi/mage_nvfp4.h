/* Mage-Flow's interface to a fused NVFP4 up projection, on Fourge's C API. Zero is success. */
#ifndef MAGE_NVFP4_H
#define MAGE_NVFP4_H

#include <stddef.h> /* NOLINT(modernize-deprecated-headers): this header is C */

#define MAGE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* Why this thread's last failed call failed. */
MAGE_API const char* mage_nvfp4_last_error(void);

/* `device` is a CUDA device, or -1 for the CPU. Threads and streams may share a context. */
MAGE_API int mage_nvfp4_create_context(int device, void** context);
MAGE_API int mage_nvfp4_destroy_context(void* context);

/* y = gelu_tanh(x . transpose(w) + bias), in w4a8. x is [m, k], bias [n] or NULL, and y [m, n], all bf16.
 * w is NVFP4 [n, k]: row-major codes, scales in 128x4 tiles, and one global scale that multiplies.
 * All pointers are on the context's device. Rows of x or y past m are neither read nor written.
 * On a GPU the work is queued on `stream`, a cudaStream_t. */
MAGE_API int mage_nvfp4_gelu_up_forward(void* context, const void* x, const void* codes, size_t code_bytes,
                                        const void* scales, size_t scale_bytes, const float* global_scale,
                                        const void* bias, void* y, int m, int k, int n, size_t stream);

#ifdef __cplusplus
}
#endif

#endif
