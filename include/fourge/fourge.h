/* Fourge's C API: fused 4-bit kernels for CPUs and NVIDIA GPUs.
 *
 * Every function may be called from any thread, throws nothing and keeps no pointer. On a GPU it
 * queues work on the context's stream and returns, so it can be captured in a CUDA graph. A call
 * that is refused writes nothing. */
#ifndef FOURGE_FOURGE_H
#define FOURGE_FOURGE_H

/* NOLINTBEGIN(modernize-*): this header is C */
#include <stddef.h>
#include <stdint.h>

#define FOURGE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum fourge_status {
  FOURGE_OK = 0,
  FOURGE_INVALID_ARGUMENT,
  FOURGE_UNSUPPORTED, /* a valid call that this build, device or forced config cannot run */
  FOURGE_RUNTIME_ERROR
} fourge_status;

/* Why this thread's last failed call failed. */
FOURGE_API const char* fourge_last_error(void);
FOURGE_API const char* fourge_version(void);
/* 0 in a build without CUDA, and on a machine without a driver. */
FOURGE_API int fourge_gpu_count(void);

/* ---- Where a call runs ---- */

enum { FOURGE_CPU = -1, FOURGE_WORKSPACE_ALIGNMENT = 64 };

/* Calls body(begin, end, state) on disjoint ranges that cover [0, count), and waits for them. */
typedef void (*fourge_parallel_for)(int64_t count, void (*body)(int64_t, int64_t, void*), void* state);

typedef struct fourge_context {
  int32_t device;  /* FOURGE_CPU or a CUDA device; all of a call's pointers are on it */
  int32_t threads; /* CPU only; 0 is OpenMP's default */
  void* stream;    /* a cudaStream_t */
  void* workspace; /* scratch with any contents; calls that may overlap each need their own */
  size_t workspace_bytes;
  fourge_parallel_for parallel_for; /* the caller's thread pool, or NULL for OpenMP */
} fourge_context;

/* ---- Tensors ---- */

typedef enum fourge_type {
  FOURGE_NONE = 0, /* an optional tensor that is absent */
  FOURGE_BF16,
  FOURGE_FP16,
  FOURGE_FP32,
  FOURGE_NVFP4,
  FOURGE_MXFP4,
  FOURGE_W4A8 /* 8-bit activations, in a layout that is private to the kind of device */
} fourge_type;

typedef enum fourge_scope { FOURGE_PER_TENSOR = 0, FOURGE_PER_BATCH, FOURGE_PER_ROW } fourge_scope;

/* A stack of matrices, plain or quantized: value = element x block scale x global scale. */
typedef struct fourge_tensor {
  fourge_type type;
  int32_t block; /* elements that share a scale: 16 in NVFP4, 32 or 16 in MXFP4 */
  int64_t batches, rows, columns;
  void* data;                                      /* elements, or codes */
  int64_t batch_stride, row_stride, column_stride; /* in elements; 4-bit and w4a8 codes are dense */
  uint8_t* scales;                                 /* in 128x4 tiles, each matrix padded on its own */
  float* global_scale;                             /* NULL means 1; FOURGE_W4A8 needs one per row */
  fourge_scope global_scope;
} fourge_tensor;

/* Describes one dense row-major matrix, with its format's usual block and no scales yet. */
FOURGE_API fourge_tensor fourge_matrix(fourge_type type, int64_t rows, int64_t columns, void* data);

typedef struct fourge_storage {
  int64_t row_bytes;   /* of `data`, for one dense row */
  int64_t scale_bytes; /* of `scales`, for one matrix */
} fourge_storage;

/* What to allocate for a tensor of this type, block and shape. */
FOURGE_API fourge_status fourge_storage_of(int32_t device, const fourge_tensor* tensor,
                                           fourge_storage* storage);

/* Copy block scales between `tensor` and a dense [batches, rows, columns / block] array. */
FOURGE_API fourge_status fourge_tile_scales(const fourge_context* context, const uint8_t* linear,
                                            const fourge_tensor* tensor);
FOURGE_API fourge_status fourge_untile_scales(const fourge_context* context, const fourge_tensor* tensor,
                                              uint8_t* linear);

/* Refuses a NaN or negative block scale, and a global scale that is negative or not finite, saying
 * where it is. The scales must be in host memory; the codes are not read. */
FOURGE_API fourge_status fourge_check_scales(const fourge_tensor* tensor);

/* ---- Quantization ---- */

typedef struct fourge_quantize_args {
  fourge_tensor x;
  fourge_tensor out;
  int32_t global_scale_given; /* read out.global_scale instead of computing and writing it */
} fourge_quantize_args;

/* Neither needs a workspace. */
FOURGE_API fourge_status fourge_quantize(const fourge_context* context, const fourge_quantize_args* args);
FOURGE_API fourge_status fourge_dequantize(const fourge_context* context, const fourge_tensor* x,
                                           const fourge_tensor* out);

/* ---- Linear ---- */

typedef enum fourge_precision {
  FOURGE_PRECISION_W4A16 = 0,
  FOURGE_PRECISION_W4A8,
  FOURGE_PRECISION_W4A4
} fourge_precision;

typedef enum fourge_activation {
  FOURGE_IDENTITY = 0,
  FOURGE_GELU_TANH,
  FOURGE_GELU,
  FOURGE_SILU,
  FOURGE_RELU,
  FOURGE_RELU2
} fourge_activation;

/* out = activation(alpha * x . transpose(w) + bias), for each batch. */
typedef struct fourge_linear_args {
  fourge_tensor x;    /* [batches, M, K]; a quantized x is multiplied as it stands */
  fourge_tensor w;    /* [batches, N, K], NVFP4 or MXFP4 */
  fourge_tensor bias; /* optional: [1 or batches, 1, N] */
  fourge_tensor out;  /* [batches, M, N] */
  float alpha;
  fourge_activation activation;
  fourge_precision precision;
  const float* input_scale; /* optional: the global scale of x in w4a4; zero means dynamic */
  const char* config;       /* optional: forces a kernel that fourge_linear_config names */
} fourge_linear_args;

/* No tensors, alpha 1, no activation, w4a16. Start from this, so that new fields get their defaults. */
FOURGE_API fourge_linear_args fourge_linear_defaults(void);

typedef struct fourge_plan {
  size_t workspace_bytes;
  char kernel[32]; /* as `config` takes it */
} fourge_plan;

/* Checks a call and says how it would run. It reads no tensor's memory and ignores the workspace. */
FOURGE_API fourge_status fourge_linear_plan(const fourge_context* context, const fourge_linear_args* args,
                                            fourge_plan* plan);
FOURGE_API fourge_status fourge_linear(const fourge_context* context, const fourge_linear_args* args);

/* The name of a device's index-th kernel, or NULL past the last. */
FOURGE_API const char* fourge_linear_config(int32_t device, int32_t index);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
