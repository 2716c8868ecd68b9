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
  FOURGE_W4A8, /* 8-bit activations, in a layout that is private to the kind of device */
  FOURGE_FP8,  /* E4M3, with no block scales */
  FOURGE_FP8_E5M2,
  FOURGE_MXFP8,
  FOURGE_MXFP8_E5M2
} fourge_type;

typedef enum fourge_scope { FOURGE_PER_TENSOR = 0, FOURGE_PER_BATCH, FOURGE_PER_ROW } fourge_scope;

/* A stack of matrices, plain or quantized: value = element x block scale x global scale. */
typedef struct fourge_tensor {
  fourge_type type;
  int32_t block; /* elements that share a scale: 16 in NVFP4, 32 or 16 in MXFP4, 32 in MXFP8 */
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

/* ---- What the fused operations share ---- */

/* A tensor marked "broadcast" has the columns of the one it applies to, and R rows in all its
 * batches, where R divides that one's T rows in all. Row t takes its row t / (T / R). So it may be
 * one row, one for each sample or one for each token; strides of 0 give other patterns. */

/* An operation's result, plain or quantized. A quantized one holds the bytes that fourge_quantize
 * gives for the result rounded to `rounding`. Unless `global_scale_given`, NVFP4, FP8 and W4A8
 * compute a global scale for each row, and the MX formats use 1. */
typedef struct fourge_output {
  fourge_tensor tensor;
  fourge_type rounding; /* a plain type; by default that of x, or bf16 if x is quantized */
  int32_t global_scale_given;
} fourge_output;

/* ---- Norms ---- */

typedef enum fourge_norm_kind { FOURGE_LAYER_NORM = 0, FOURGE_RMS_NORM } fourge_norm_kind;

/* With s = x + residual rounded to the type of x, and n the normalised rows of s:
 * out = ((n * weight + bias) * (1 + scale + scale_table) + shift + shift_table) * smooth.
 * All but x and out are optional. It needs no workspace. */
typedef struct fourge_norm_args {
  fourge_norm_kind kind;
  float eps;
  fourge_tensor x;
  fourge_tensor residual;                 /* shaped like x */
  fourge_tensor sum;                      /* receives s, in the type of x; it may be x or residual */
  fourge_tensor weight, bias, smooth;     /* one row */
  fourge_tensor scale, shift;             /* broadcast; plain or FP8 */
  fourge_tensor scale_table, shift_table; /* broadcast */
  fourge_output out;                      /* shaped like x; a plain one may be x */
} fourge_norm_args;

/* No tensors, and the kind's usual eps: 1e-5, or 1e-6 for the RMS norm. */
FOURGE_API fourge_norm_args fourge_norm_defaults(fourge_norm_kind kind);
FOURGE_API fourge_status fourge_norm(const fourge_context* context, const fourge_norm_args* args);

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

/* Splits a product's N columns into gate and up, for activation(gate) * (up + up_offset). */
typedef struct fourge_gate {
  int32_t enabled;
  int32_t interleave; /* 0 for two halves, or alternating runs of a power of two up to 64 */
  int32_t up_first;
  float clamp; /* gate is at most this, and up within plus or minus this; infinity for none */
  float alpha; /* silu(v) = v * sigmoid(alpha * v) */
  float up_offset;
} fourge_gate;

/* For each batch, Z = alpha * (x * smooth) . transpose(w) + bias, and the result is
 * residual + residual_gate * activation(Z). It has N columns, or N / 2 with a gate. */
typedef struct fourge_linear_args {
  fourge_tensor x;    /* [batches, M, K]; a quantized x is multiplied as it stands */
  fourge_tensor w;    /* [batches, N, K], of any type but W4A8 */
  fourge_tensor bias; /* optional: [1 or batches, 1, N] */
  fourge_output out;  /* must not overlap x or w */
  float alpha;
  fourge_activation activation;
  fourge_gate gate;
  fourge_precision precision;  /* matters only for 4-bit weights */
  const float* input_scale;    /* optional: the global scale of x in w4a4; zero means dynamic */
  fourge_tensor smooth;        /* optional, for a plain x: one row */
  fourge_tensor residual;      /* optional: shaped like the result; it may be the result's tensor */
  fourge_tensor residual_gate; /* optional: broadcast */
  fourge_tensor preactivation; /* optional, with a gate: receives Z, [batches, M, N] */
  float* amax;                 /* optional: raised to the result's largest magnitude, before rounding */
  const char* config;          /* optional: forces a kernel that fourge_linear_config names */
} fourge_linear_args;

/* No tensors, alpha 1, no activation, no gate, w4a16. Start from this, so that new fields get their defaults.
 */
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
