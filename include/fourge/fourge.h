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

/* ---- Mixture of experts ---- */

enum { FOURGE_MOST_EXPERTS = 1024, FOURGE_MOST_EXPERTS_PER_TOKEN = 32, FOURGE_NO_EXPERT = -1 };

/* The k experts of each of T tokens. A (token, slot) pair has the index token * k + slot. */
typedef struct fourge_routing {
  fourge_tensor weights; /* plain, [T, k] */
  void* ids;             /* dense, [T, k] */
  int32_t id_bytes;      /* 4 or 8 */
} fourge_routing;

typedef enum fourge_scoring { FOURGE_SOFTMAX = 0, FOURGE_SIGMOID } fourge_scoring;

/* Takes each token's k experts with the largest score + bias, the best first, and the lower id first
 * among equals. Their weights are their scores, without the bias. It needs no workspace. */
typedef struct fourge_route_args {
  fourge_tensor logits; /* plain, [T, E] */
  fourge_tensor bias;   /* optional: one row */
  fourge_routing out;
  fourge_scoring scoring;
  int32_t groups;       /* equal, contiguous ranges of experts */
  int32_t top_groups;   /* how many of them a token may use */
  int32_t group_voters; /* a group counts as the sum of its 1 or 2 largest score + bias */
  int32_t renormalize;  /* makes a token's weights add up to 1 */
  float scale;          /* then multiplies them */
} fourge_route_args;

/* No tensors, softmax, one group with two voters, no renormalisation, scale 1. */
FOURGE_API fourge_route_args fourge_route_defaults(void);
FOURGE_API fourge_status fourge_route(const fourge_context* context, const fourge_route_args* args);

/* One projection of every expert. */
typedef struct fourge_experts {
  fourge_tensor w;          /* NVFP4 or MXFP4, [E, N, K] */
  fourge_tensor bias;       /* optional: [1 or E, 1, N] */
  const float* input_scale; /* optional: the global scale of its input in w4a4; zero means dynamic */
  fourge_scope input_scope; /* FOURGE_PER_TENSOR for one input scale, or FOURGE_PER_BATCH for E */
} fourge_experts;

/* out[t] = residual[t] + the sum over slots of weight * (down[e] . h + down.bias[e]), where e is the
 * slot's id and h = activation(up[e] . x[t] + up.bias[e]), gated or not, rounded to the type of x (bf16
 * if x is quantized). FOURGE_NO_EXPERT is skipped. Any other id outside the stack is refused on the
 * CPU; on a GPU it makes its token's output NaN. */
typedef struct fourge_moe_args {
  fourge_tensor x;     /* [T, H]; a quantized x is multiplied as it stands */
  fourge_experts up;   /* [E, 2I, H] with a gate, else [E, I, H] */
  fourge_experts down; /* [E, N, I] */
  fourge_routing routing;
  fourge_tensor out;      /* plain, [T, N]; must not overlap x */
  fourge_tensor residual; /* optional, such as a shared expert's result: shaped like out; it may be out */
  fourge_activation activation;
  fourge_gate gate;
  fourge_precision precision;
  /* The weights multiply x instead. In w4a4 that product is rounded to the type of x, then quantized. */
  int32_t weights_on_input;
  int32_t* expert_counts; /* optional, [E]: each grows by the number of pairs that its expert received */
  const char* config;     /* optional: forces a kernel that fourge_moe_config names */
} fourge_moe_args;

/* The second half alone, with h = activation(gate) * up rounded once to the type of gate. Without `up`,
 * `gate` is h; if it is quantized, it is multiplied as it stands, and by down.input_scale. */
typedef struct fourge_moe_down_args {
  fourge_tensor gate; /* [T, k, I], or [T * k, I] in one batch */
  fourge_tensor up;   /* optional, for a plain gate: its shape and type */
  fourge_experts down;
  fourge_routing routing;
  fourge_tensor out;
  fourge_activation activation;
  fourge_precision precision;
  const char* config;
} fourge_moe_down_args;

/* No tensors, SiLU with a gate in two halves, w4a16. */
FOURGE_API fourge_moe_args fourge_moe_defaults(void);
FOURGE_API fourge_moe_down_args fourge_moe_down_defaults(void);

/* A plan depends on shapes and options, never on the ids. */
FOURGE_API fourge_status fourge_moe_plan(const fourge_context* context, const fourge_moe_args* args,
                                         fourge_plan* plan);
FOURGE_API fourge_status fourge_moe(const fourge_context* context, const fourge_moe_args* args);
FOURGE_API fourge_status fourge_moe_down_plan(const fourge_context* context, const fourge_moe_down_args* args,
                                              fourge_plan* plan);
FOURGE_API fourge_status fourge_moe_down(const fourge_context* context, const fourge_moe_down_args* args);

FOURGE_API const char* fourge_moe_config(int32_t device, int32_t index);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
