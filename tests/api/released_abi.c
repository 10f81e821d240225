/* Pins the ABI as released, on 64-bit platforms. This compiles only while anyattn.h keeps it: add lines, and never
 * change one. tests/cmake/test_install.py checks that the library exports exactly these functions. */
#include <anyattn/anyattn.h>
#include <anyattn/metal.h>
#include <anyattn/vulkan.h>
#include <anyattn/webgpu.h>

const char* anyattn_last_error(void);
const char* anyattn_version(void);
size_t anyattn_dtype_size(int32_t);
const char* anyattn_dtype_name(int32_t);
anyattn_status anyattn_tensor_contiguous(void*, int32_t, int32_t, const int64_t*, anyattn_tensor*);
anyattn_status anyattn_convert(const void*, int32_t, void*, int32_t, size_t);
size_t anyattn_backend_count(void);
const char* anyattn_backend_name(size_t);
const char* anyattn_backend_unavailable_reason(size_t);
size_t anyattn_backend_device_count(size_t);
const char* anyattn_backend_device_name(size_t, size_t);
anyattn_status anyattn_device_open(const char*, anyattn_device**);
void anyattn_device_close(anyattn_device*);
const char* anyattn_device_name(const anyattn_device*);
const char* anyattn_device_description(const anyattn_device*);
size_t anyattn_device_kernel_count(const anyattn_device*);
const char* anyattn_device_kernel_name(const anyattn_device*, size_t);
anyattn_status anyattn_device_synchronize(anyattn_device*, void*);
anyattn_status anyattn_buffer_allocate(anyattn_device*, uint64_t, void**);
void anyattn_buffer_free(anyattn_device*, void*);
anyattn_status anyattn_buffer_upload(anyattn_device*, void*, uint64_t, const void*, uint64_t);
anyattn_status anyattn_buffer_download(anyattn_device*, const void*, uint64_t, void*, uint64_t);
anyattn_status anyattn_set_num_threads(int32_t);
int32_t anyattn_num_threads(void);
anyattn_status anyattn_run(anyattn_device*, int32_t, const anyattn_options*, const anyattn_operands*,
                           const anyattn_launch*);
anyattn_status anyattn_plan_create(anyattn_device*, int32_t, const anyattn_options*, const anyattn_operands*,
                                   anyattn_plan**);
void anyattn_plan_destroy(anyattn_plan*);
anyattn_status anyattn_plan_get_info(const anyattn_plan*, anyattn_plan_info*);
anyattn_status anyattn_plan_run(const anyattn_plan*, const anyattn_operands*, const anyattn_launch*);
anyattn_status anyattn_plan_time(const anyattn_plan*, const anyattn_operands*, const anyattn_launch*, int32_t, double*);
anyattn_status anyattn_check_indices(int32_t, const anyattn_options*, const anyattn_operands*);
anyattn_status anyattn_check_slots(const anyattn_append_operands*);
anyattn_status anyattn_merge(anyattn_device*, const anyattn_merge_operands*, const anyattn_launch*);
anyattn_status anyattn_append_kv(anyattn_device*, const anyattn_append_operands*, const anyattn_launch*);

#define VALUE(name, value) _Static_assert(ANYATTN_##name == (value), #name)
#define FIELD(owner, type, name, offset)                                                       \
  _Static_assert(offsetof(anyattn_##owner, name) == (offset) &&                                \
                     _Generic(&((anyattn_##owner*)0)->name, __typeof__(type)*: 1, default: 0), \
                 #name)

VALUE(OK, 0);
VALUE(INVALID_ARGUMENT, 1);
VALUE(UNSUPPORTED, 2);
VALUE(DEVICE_UNAVAILABLE, 3);
VALUE(OUT_OF_MEMORY, 4);
VALUE(DEVICE_ERROR, 5);
VALUE(INTERNAL_ERROR, 6);
VALUE(INTERRUPTED, 7);
VALUE(NONE, 0);
VALUE(F32, 1);
VALUE(F16, 2);
VALUE(BF16, 3);
VALUE(I32, 4);
VALUE(I64, 5);
VALUE(BOOL, 6);
VALUE(E4M3, 7);
VALUE(U8, 8);
VALUE(BY_DTYPE, 0);
VALUE(Q8_0, 1);
VALUE(Q4_0, 2);
VALUE(FORWARD, 0);
VALUE(BACKWARD, 1);
VALUE(BHSD, 0);
VALUE(BSHD, 1);
VALUE(MAX_RANK, 4);
VALUE(MAX_KEY_RANGES, 16);
VALUE(MASK_BLOCK, 64);
VALUE(BLOCK_HIDDEN, -1);
VALUE(BLOCK_VISIBLE, -2);

#if UINTPTR_MAX == UINT64_MAX
_Static_assert(sizeof(anyattn_tensor) == 88, "a tensor never grows");

FIELD(tensor, void*, data, 0);
FIELD(tensor, uint64_t, byte_offset, 8);
FIELD(tensor, int32_t, dtype, 16);
FIELD(tensor, int32_t, rank, 20);
FIELD(tensor, int64_t[4], shape, 24);
FIELD(tensor, int64_t[4], strides, 56);

FIELD(options, size_t, size, 0);
FIELD(options, const char*, kernel, 8);
FIELD(options, uint64_t, seed, 16);
FIELD(options, double, scale, 24);
FIELD(options, double, softcap, 32);
FIELD(options, double, dropout, 40);
FIELD(options, int32_t, layout, 48);
FIELD(options, int32_t, window_left, 52);
FIELD(options, int32_t, window_right, 56);
FIELD(options, int32_t, q_offset, 60);
FIELD(options, int32_t, block_q, 64);
FIELD(options, int32_t, block_kv, 68);
FIELD(options, int32_t, threads, 72);
FIELD(options, int32_t, max_seqlen_q, 76);
FIELD(options, int32_t, max_seqlen_k, 80);
FIELD(options, uint8_t, causal, 84);
FIELD(options, uint8_t, has_scale, 85);
FIELD(options, uint8_t, has_window_left, 86);
FIELD(options, uint8_t, has_window_right, 87);
FIELD(options, uint8_t, has_q_offset, 88);
FIELD(options, uint8_t, deterministic, 89);
FIELD(options, uint8_t, batch_invariant, 90);
FIELD(options, uint64_t, expected_runs, 96);
FIELD(options, double, q_scale, 104);
FIELD(options, double, k_scale, 112);
FIELD(options, double, v_scale, 120);
FIELD(options, int32_t, k_format, 128);
FIELD(options, int32_t, v_format, 132);

FIELD(operands, size_t, size, 0);
FIELD(operands, anyattn_tensor, q, 8);
FIELD(operands, anyattn_tensor, k, 96);
FIELD(operands, anyattn_tensor, v, 184);
FIELD(operands, anyattn_tensor, out, 272);
FIELD(operands, anyattn_tensor, lse, 360);
FIELD(operands, anyattn_tensor, d_out, 448);
FIELD(operands, anyattn_tensor, d_lse, 536);
FIELD(operands, anyattn_tensor, dq, 624);
FIELD(operands, anyattn_tensor, dk, 712);
FIELD(operands, anyattn_tensor, dv, 800);
FIELD(operands, anyattn_tensor, dbias, 888);
FIELD(operands, anyattn_tensor, dsinks, 976);
FIELD(operands, anyattn_tensor, q_lengths, 1064);
FIELD(operands, anyattn_tensor, kv_lengths, 1152);
FIELD(operands, anyattn_tensor, q_offsets, 1240);
FIELD(operands, anyattn_tensor, cu_seqlens_q, 1328);
FIELD(operands, anyattn_tensor, cu_seqlens_k, 1416);
FIELD(operands, anyattn_tensor, mask, 1504);
FIELD(operands, anyattn_tensor, bias, 1592);
FIELD(operands, anyattn_tensor, alibi_slopes, 1680);
FIELD(operands, anyattn_tensor, sinks, 1768);
FIELD(operands, anyattn_tensor, seed, 1856);
FIELD(operands, anyattn_tensor, page_table, 1944);
FIELD(operands, anyattn_tensor, kv_starts, 2032);
FIELD(operands, anyattn_tensor, q_scales, 2120);
FIELD(operands, anyattn_tensor, k_scales, 2208);
FIELD(operands, anyattn_tensor, v_scales, 2296);
FIELD(operands, anyattn_tensor, key_indices, 2384);
FIELD(operands, anyattn_tensor, key_ranges, 2472);
FIELD(operands, anyattn_tensor, block_mask, 2560);
FIELD(operands, anyattn_tensor, block_patterns, 2648);
FIELD(operands, anyattn_tensor, relative_bias, 2736);
FIELD(operands, anyattn_tensor, d_relative_bias, 2824);

FIELD(launch, size_t, size, 0);
FIELD(launch, void*, stream, 8);
FIELD(launch, void*, workspace, 16);
FIELD(launch, uint64_t, workspace_offset, 24);
FIELD(launch, uint64_t, workspace_bytes, 32);
FIELD(launch, int32_t, thread_index, 40);
FIELD(launch, int32_t, thread_count, 44);
FIELD(launch, int32_t (*)(void*), should_stop, 48);
FIELD(launch, void*, stop_context, 56);
FIELD(launch, void (*)(void*, void (*)(void*), void*), run_team, 64);
FIELD(launch, void*, team_context, 72);

FIELD(plan_info, size_t, size, 0);
FIELD(plan_info, const char*, kernel, 8);
FIELD(plan_info, uint64_t, workspace_bytes, 16);
FIELD(plan_info, int32_t, block_q, 24);
FIELD(plan_info, int32_t, block_kv, 28);

FIELD(merge_operands, size_t, size, 0);
FIELD(merge_operands, size_t, count, 8);
FIELD(merge_operands, const anyattn_tensor*, outs, 16);
FIELD(merge_operands, const anyattn_tensor*, lses, 24);
FIELD(merge_operands, anyattn_tensor, out, 32);
FIELD(merge_operands, anyattn_tensor, lse, 120);
FIELD(merge_operands, int32_t, layout, 208);

FIELD(append_operands, size_t, size, 0);
FIELD(append_operands, anyattn_tensor, k_cache, 8);
FIELD(append_operands, anyattn_tensor, v_cache, 96);
FIELD(append_operands, anyattn_tensor, k, 184);
FIELD(append_operands, anyattn_tensor, v, 272);
FIELD(append_operands, anyattn_tensor, slots, 360);
FIELD(append_operands, int32_t, layout, 448);
FIELD(append_operands, anyattn_tensor, k_scales, 456);
FIELD(append_operands, anyattn_tensor, v_scales, 544);
FIELD(append_operands, double, k_scale, 632);
FIELD(append_operands, double, v_scale, 640);
FIELD(append_operands, int32_t, k_format, 648);
FIELD(append_operands, int32_t, v_format, 652);

FIELD(vulkan_engine, size_t, size, 0);
FIELD(vulkan_engine, struct VkInstance_T*, instance, 8);
FIELD(vulkan_engine, struct VkPhysicalDevice_T*, physical_device, 16);
FIELD(vulkan_engine, struct VkDevice_T*, device, 24);
FIELD(vulkan_engine, struct VkQueue_T*, queue, 32);
FIELD(vulkan_engine, const struct VkDeviceCreateInfo*, created_with, 40);
FIELD(vulkan_engine, struct VkPipelineCache_T*, pipeline_cache, 48);
FIELD(vulkan_engine, uint32_t, queue_family, 56);

FIELD(webgpu_engine, size_t, size, 0);
FIELD(webgpu_engine, struct WGPUDeviceImpl*, device, 8);
#endif

anyattn_status anyattn_metal_device_adopt(void*, anyattn_device**);
anyattn_status anyattn_metal_buffer_adopt(anyattn_device*, void*, void**);
anyattn_status anyattn_metal_stream_open(anyattn_device*, void*, void**);
void anyattn_metal_stream_close(anyattn_device*, void*);
anyattn_status anyattn_webgpu_device_adopt(const anyattn_webgpu_engine*, anyattn_device**);
anyattn_status anyattn_webgpu_buffer_adopt(anyattn_device*, struct WGPUBufferImpl*, void**);

anyattn_status anyattn_vulkan_device_adopt(const anyattn_vulkan_engine*, anyattn_device**);
anyattn_status anyattn_vulkan_buffer_adopt(anyattn_device*, struct VkBuffer_T*, uint64_t, void**);
anyattn_status anyattn_vulkan_stream_open(anyattn_device*, struct VkCommandBuffer_T*, void**);
void anyattn_vulkan_stream_close(anyattn_device*, void*);
