/* This is anyattn's C ABI. The shared library exports only it and the interop headers' functions.
 *
 * Structs that begin with `size` grow only at the end. Zero them, set `size` to their sizeof, and fill in what you
 * need: zero is always the default. Every function may be called from any thread. */
#ifndef ANYATTN_ANYATTN_H
#define ANYATTN_ANYATTN_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this header is C. */
#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(ANYATTN_EXPORTING)
#define ANYATTN_API __declspec(dllexport)
#elif defined(_WIN32)
#define ANYATTN_API __declspec(dllimport)
#elif defined(__GNUC__)
#define ANYATTN_API __attribute__((visibility("default")))
#else
#define ANYATTN_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef enum anyattn_status {
  ANYATTN_OK = 0,
  ANYATTN_INVALID_ARGUMENT = 1,   /* The call breaks a rule. The outputs are untouched. */
  ANYATTN_UNSUPPORTED = 2,        /* No kernel of this device covers the call. The outputs are untouched. */
  ANYATTN_DEVICE_UNAVAILABLE = 3, /* There is no such device, or its back end cannot start. */
  ANYATTN_OUT_OF_MEMORY = 4,
  ANYATTN_DEVICE_ERROR = 5,
  ANYATTN_INTERNAL_ERROR = 6,
  ANYATTN_INTERRUPTED = 7 /* The launch's should_stop ended the run. The outputs are incomplete. */
} anyattn_status;

/* Says why this thread's latest failing call failed. The text is valid until the thread's next failure. */
ANYATTN_API const char* anyattn_last_error(void);

ANYATTN_API const char* anyattn_version(void);

/* ---- Tensors ---- */

typedef enum anyattn_dtype {
  ANYATTN_NONE = 0, /* This marks an operand as absent. */
  ANYATTN_F32 = 1,
  ANYATTN_F16 = 2,
  ANYATTN_BF16 = 3,
  ANYATTN_I32 = 4,
  ANYATTN_I64 = 5,
  ANYATTN_BOOL = 6, /* It takes one byte, and anything but 0 is true. */
  ANYATTN_E4M3 = 7, /* This is float8_e4m3fn, which reaches 448 and has no infinities. */
  ANYATTN_U8 = 8    /* These bytes hold the blocks of an anyattn_format. */
} anyattn_dtype;

/* A block format is ggml's. Each 32 elements of a row take one block, which begins with an f16 d. The tensor is u8, and
 * its last axis is a row's bytes, which are contiguous and begin at an even address. */
typedef enum anyattn_format {
  ANYATTN_BY_DTYPE = 0, /* The tensor holds plain elements. */
  ANYATTN_Q8_0 = 1,     /* 32 int8 follow d, and each means d x value. */
  ANYATTN_Q4_0 = 2 /* 16 bytes follow d, with elements 0 to 15 in their low nibbles; each means d x (nibble - 8). */
} anyattn_format;

#define ANYATTN_MAX_RANK 4

/* A tensor is a view of device memory. Other structs embed it, so it never grows. */
typedef struct anyattn_tensor {
  void* data;           /* This is a pointer, or a buffer handle on devices that have no pointers. */
  uint64_t byte_offset; /* It leads from `data` to the element whose indices are all 0. */
  int32_t dtype;        /* It holds an anyattn_dtype. */
  int32_t rank;
  int64_t shape[ANYATTN_MAX_RANK];
  int64_t strides[ANYATTN_MAX_RANK]; /* They count elements. An input's may be zero or negative. */
} anyattn_tensor;

/* Gives the bytes per element, or 0 for ANYATTN_NONE and unknown values. */
ANYATTN_API size_t anyattn_dtype_size(int32_t dtype);
ANYATTN_API const char* anyattn_dtype_name(int32_t dtype);

/* Describes row-major memory. */
ANYATTN_API anyattn_status anyattn_tensor_contiguous(void* data, int32_t dtype, int32_t rank, const int64_t* shape,
                                                     anyattn_tensor* tensor);

/* Converts `count` host values among f32, f16, bf16 and e4m3, rounding to nearest even. e4m3 saturates. */
ANYATTN_API anyattn_status anyattn_convert(const void* from, int32_t from_dtype, void* to, int32_t to_dtype,
                                           size_t count);

/* ---- Back ends and devices ---- */

typedef struct anyattn_device anyattn_device;

/* These list every back end that this release knows, built or not. The strings live as long as the library. */
ANYATTN_API size_t anyattn_backend_count(void);
ANYATTN_API const char* anyattn_backend_name(size_t backend);
/* Says why the back end has no device, or gives NULL when it has one. */
ANYATTN_API const char* anyattn_backend_unavailable_reason(size_t backend);
ANYATTN_API size_t anyattn_backend_device_count(size_t backend);
ANYATTN_API const char* anyattn_backend_device_name(size_t backend, size_t index);

/* Opens a device ("cpu", "cuda:1"), the first of a back end ("vulkan"), or "best". Plans keep their device alive;
 * buffers must be freed before it closes. */
ANYATTN_API anyattn_status anyattn_device_open(const char* name, anyattn_device** device);
ANYATTN_API void anyattn_device_close(anyattn_device* device);
ANYATTN_API const char* anyattn_device_name(const anyattn_device* device);
ANYATTN_API const char* anyattn_device_description(const anyattn_device* device);
/* These list the kernels that this device can run, preferred first. */
ANYATTN_API size_t anyattn_device_kernel_count(const anyattn_device* device);
ANYATTN_API const char* anyattn_device_kernel_name(const anyattn_device* device, size_t index);

/* Waits for the work queued on `stream` (NULL: the default stream). */
ANYATTN_API anyattn_status anyattn_device_synchronize(anyattn_device* device, void* stream);

/* Buffers begin on a multiple of 256 bytes. Copies run on the default stream and return when they are complete. */
ANYATTN_API anyattn_status anyattn_buffer_allocate(anyattn_device* device, uint64_t bytes, void** buffer);
ANYATTN_API void anyattn_buffer_free(anyattn_device* device, void* buffer);
ANYATTN_API anyattn_status anyattn_buffer_upload(anyattn_device* device, void* buffer, uint64_t byte_offset,
                                                 const void* host, uint64_t bytes);
ANYATTN_API anyattn_status anyattn_buffer_download(anyattn_device* device, const void* buffer, uint64_t byte_offset,
                                                   void* host, uint64_t bytes);

/* Sets the size of the CPU pool. 0 restores the default: OMP_NUM_THREADS, or else the CPUs that affinity and the cgroup
 * quota allow. */
ANYATTN_API anyattn_status anyattn_set_num_threads(int32_t threads);
ANYATTN_API int32_t anyattn_num_threads(void);

/* ---- Attention ---- */

typedef enum anyattn_pass { ANYATTN_FORWARD = 0, ANYATTN_BACKWARD = 1 } anyattn_pass;

/* A layout is the order of the axes of q, k, v, out and their gradients, where they have four. */
typedef enum anyattn_layout { ANYATTN_BHSD = 0, ANYATTN_BSHD = 1 } anyattn_layout;

typedef struct anyattn_options {
  size_t size;
  const char* kernel;                 /* A name forces that kernel. NULL picks the first that fits. */
  uint64_t seed;                      /* Dropout uses it, unless operands.seed is given. */
  double scale;                       /* It needs has_scale. The default is 1 / sqrt(D). */
  double softcap;                     /* 0 means none. */
  double dropout;                     /* It lies in [0, 1). */
  int32_t layout;                     /* It holds an anyattn_layout. */
  int32_t window_left, window_right;  /* These inclusive distances each need their has_ flag. */
  int32_t q_offset;                   /* It needs has_q_offset. By default the last query sees the last key. */
  int32_t block_q, block_kv;          /* These force the tile sizes. */
  int32_t threads;                    /* At most so many CPU threads share a run; 0 means anyattn_num_threads(). */
  int32_t max_seqlen_q, max_seqlen_k; /* The longest sequences guide the tiling, and never affect correctness. */
  uint8_t causal;
  uint8_t has_scale, has_window_left, has_window_right, has_q_offset; /* A nonzero value without its flag is refused. */
  uint8_t deterministic;                                              /* Backward gives the same bits on every run. */
  uint8_t batch_invariant; /* Forward gives a row the same bits in any batch, chunk or cache, on any thread count. */
  uint8_t reserved[5];     /* It must be zero. */
  uint64_t expected_runs;  /* 0 means many. A plan for a few runs is quicker to make, and slower to queue. */
  /* An element of an e4m3 q, k or v means its value times its scale, which is positive; 0 means 1. */
  double q_scale, k_scale, v_scale;
  int32_t k_format, v_format; /* Each holds an anyattn_format. */
} anyattn_options;

#define ANYATTN_MAX_KEY_RANGES 16

/* A block mask cuts the scores into blocks of this many queries and keys. */
#define ANYATTN_MASK_BLOCK 64

/* An entry of a block mask is one of these, or else the number of a pattern. */
typedef enum anyattn_block { ANYATTN_BLOCK_HIDDEN = -1, ANYATTN_BLOCK_VISIBLE = -2 } anyattn_block;

/* The comments give each operand's shape and dtype. d_lse and all from dbias on are optional, and so is lse in
 * forward. In a varlen batch q, out and their gradients are (total_q, H, D) and lse is (H, total_q); with cu_seqlens_k,
 * k and v are (total_k, Hkv, D). A pass ignores the operands that belong to the other. */
typedef struct anyattn_operands {
  size_t size;
  anyattn_tensor q;   /* B x H x Lq x D */
  anyattn_tensor k;   /* B x Hkv x Lk x D */
  anyattn_tensor v;   /* B x Hkv x Lk x Dv */
  anyattn_tensor out; /* B x H x Lq x Dv. Forward writes it and backward reads it. */
  anyattn_tensor lse; /* B x H x Lq, f32. Forward writes it and backward reads it. */

  anyattn_tensor d_out;      /* It is like out, and backward reads it. */
  anyattn_tensor d_lse;      /* It is like lse, and backward reads it. */
  anyattn_tensor dq, dk, dv; /* They are like q, k and v, and backward writes them. */
  anyattn_tensor dbias;      /* It has bias's shape, and its dtype or f32. */
  anyattn_tensor dsinks;     /* It is like sinks. */

  anyattn_tensor q_lengths, kv_lengths, q_offsets; /* B, i32 */
  anyattn_tensor cu_seqlens_q, cu_seqlens_k;       /* B + 1, i32 */
  anyattn_tensor mask;                             /* It is bool, and broadcasts to B x H x Lq x Lk. */
  anyattn_tensor bias;         /* It has f32 or k's dtype, or in forward f16 or q's, and broadcasts likewise. */
  anyattn_tensor alibi_slopes; /* H or B x H, f32 */
  anyattn_tensor sinks;        /* H, f32 */
  anyattn_tensor seed;         /* It is one i64, which is read when the kernel runs. */

  /* B x max_pages, i32. It serves forward only, and never goes with cu_seqlens_k. k and v then hold pages: their batch
   * axis counts pages and their length is the page size. Key j of sequence b is row j % page size of page
   * page_table[b][j / page size], and Lk is max_pages x page size. */
  anyattn_tensor page_table;
  anyattn_tensor kv_starts; /* B, i32. A sequence's keys before its start are hidden, and no position moves. */

  /* These four serve forward only. The scales are f32 of Hkv or B x Hkv, in place of q_scale, k_scale and v_scale. */
  anyattn_tensor q_scales, k_scales, v_scales;
  /* B x (Hkv or 1) x Lq x K, or in a varlen batch (Hkv or 1) x total_q x K; i32. A row sees only the keys that it
   * lists, which are distinct. A negative index is skipped. */
  anyattn_tensor key_indices;

  /* It is i32, and broadcasts to B x H x Lq x 2R, or in a varlen batch to H x total_q x 2R. A row sees only the union
   * of its R ranges of keys [lo, hi), which are stored as lo, hi, lo, hi and so on, and may hold any numbers. */
  anyattn_tensor key_ranges;
  /* It is i32, and broadcasts to B x H x ceil(Lq / 64) x ceil(Lk / 64). See anyattn_block. */
  anyattn_tensor block_mask;
  /* P x 64 x 2, i32. Row i of a block with pattern n sees its key j if bit j % 32 of [n][i][j / 32] is set. */
  anyattn_tensor block_patterns;
  /* H x (2R + 1), f32. A query at position p adds column clamp(j - p, -R, R) + R to the score of key j. */
  anyattn_tensor relative_bias;
  anyattn_tensor d_relative_bias; /* It is like relative_bias, and backward writes it. */
} anyattn_operands;

/* A launch says where and with what a call runs. A NULL launch means all defaults. */
typedef struct anyattn_launch {
  size_t size;
  void* stream;              /* This is a cudaStream_t, or what an interop header gives. */
  void* workspace;           /* This device memory may hold anything. No concurrent run may use it. */
  uint64_t workspace_offset; /* It must lead to a multiple of 16 bytes. */
  uint64_t workspace_bytes;
  /* On the CPU, a count above 0 makes the call do only this thread's share, without the pool. Call it once for each
   * index with the same operands and workspace, in any order or at once; the shares never wait for one another. */
  int32_t thread_index, thread_count;
  /* A long run of attention on the CPU calls this on the calling thread, about ten times a second, with `stop_context`.
   * Any answer but 0 ends the run with ANYATTN_INTERRUPTED. It may call the library, and must not throw. */
  int32_t (*should_stop)(void* context);
  void* stop_context;
  /* This lends the caller's team of threads to a run of attention on the CPU, in place of the pool. It calls
   * work(argument) on each of them, the calling thread included, and returns when all have returned, as an OpenMP
   * parallel region does. They may be any number, and need not run at once. A small run does not call it. */
  void (*run_team)(void* context, void (*work)(void* argument), void* argument);
  void* team_context;
} anyattn_launch;

/* Plans and runs in one step, taking scratch memory from the device unless `launch` brings enough. */
ANYATTN_API anyattn_status anyattn_run(anyattn_device* device, int32_t pass, const anyattn_options* options,
                                       const anyattn_operands* operands, const anyattn_launch* launch);

/* A plan is a validated problem with its kernel chosen. Threads may share it. */
typedef struct anyattn_plan anyattn_plan;

typedef struct anyattn_plan_info {
  size_t size;
  const char* kernel; /* The name lives as long as the plan. */
  uint64_t workspace_bytes;
  int32_t block_q, block_kv;
} anyattn_plan_info;

/* Reads the operands' dtypes, shapes, strides and alignment, never their contents. NULL data counts as aligned. */
ANYATTN_API anyattn_status anyattn_plan_create(anyattn_device* device, int32_t pass, const anyattn_options* options,
                                               const anyattn_operands* operands, anyattn_plan** plan);
ANYATTN_API void anyattn_plan_destroy(anyattn_plan* plan);
ANYATTN_API anyattn_status anyattn_plan_get_info(const anyattn_plan* plan, anyattn_plan_info* info);

/* A run neither allocates device memory nor waits for a GPU, and can be captured in a CUDA graph. The operands may
 * differ from the planned ones only in their addresses. */
ANYATTN_API anyattn_status anyattn_plan_run(const anyattn_plan* plan, const anyattn_operands* operands,
                                            const anyattn_launch* launch);

/* Runs the plan `repeats` times back to back, waits, and gives the mean seconds per run by the device's own clock. */
ANYATTN_API anyattn_status anyattn_plan_time(const anyattn_plan* plan, const anyattn_operands* operands,
                                             const anyattn_launch* launch, int32_t repeats, double* seconds);

/* Results over disjoint sets of keys are combined into `out` and `lse`. Three-axis outs are varlen batches. */
typedef struct anyattn_merge_operands {
  size_t size;
  size_t count;
  const anyattn_tensor* outs; /* There are `count` of them, of one shape and dtype. */
  const anyattn_tensor* lses;
  anyattn_tensor out; /* It has the parts' shape, and any float dtype. */
  anyattn_tensor lse; /* It is optional. */
  int32_t layout;     /* It holds an anyattn_layout. */
  int32_t reserved;   /* It must be zero. */
} anyattn_merge_operands;

/* Of `launch`, only the stream applies. */
ANYATTN_API anyattn_status anyattn_merge(anyattn_device* device, const anyattn_merge_operands* operands,
                                         const anyattn_launch* launch);

/* New keys and values go to the given slots of a cache. A contiguous cache's pages are its sequences. */
typedef struct anyattn_append_operands {
  size_t size;
  anyattn_tensor k_cache; /* pages x Hkv x page size x D. Only the given slots are written. */
  anyattn_tensor v_cache; /* It has Dv. Omit it and v where the values are a view of the keys, as in MLA. */
  anyattn_tensor k, v; /* B x Hkv x L x D and Dv, or varlen (T, Hkv, D). Each has its cache's dtype or f32, or any float
                          dtype if that cache is quantised. */
  /* B x L or T, i32 or i64. A slot is page x page size + row, and a negative one is skipped. One past the cache is
   * refused on the CPU, and skipped on a GPU. Each element of a slot given twice comes from either row. */
  anyattn_tensor slots;
  int32_t layout;   /* It holds an anyattn_layout. */
  int32_t reserved; /* It must be zero. */
  /* These are as in attention. An e4m3 cache gets each value over its scale, and blocks are ggml's, bit for bit. Varlen
   * rows take scales of Hkv only. */
  anyattn_tensor k_scales, v_scales;
  double k_scale, v_scale;
  int32_t k_format, v_format;
} anyattn_append_operands;

/* This neither allocates device memory nor waits for a GPU. Of `launch`, only the stream applies. */
ANYATTN_API anyattn_status anyattn_append_kv(anyattn_device* device, const anyattn_append_operands* operands,
                                             const anyattn_launch* launch);

/* The CPU device refuses a bad length, varlen offset, page number, key index or block, but a GPU can only answer one
 * with NaN. A caller who has those values on the host can have them refused by name before uploading them. Here the i32
 * operands point to host memory, or have NULL data to go unchecked. The addresses of the other operands are ignored. */
ANYATTN_API anyattn_status anyattn_check_indices(int32_t pass, const anyattn_options* options,
                                                 const anyattn_operands* operands);

/* This does the same for the slots of anyattn_append_kv. */
ANYATTN_API anyattn_status anyattn_check_slots(const anyattn_append_operands* operands);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
