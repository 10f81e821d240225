/* Runs anyattn on an engine's own Vulkan device, buffers and command buffers, with no copy. anyattn never destroys the
 * engine's objects, and each must outlive the handle that is made from it. */
#ifndef ANYATTN_VULKAN_H
#define ANYATTN_VULKAN_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this header is C. */
#include <anyattn/anyattn.h>

#ifdef __cplusplus
extern "C" {
#endif

/* vulkan_core.h's handles point to these, on a 64-bit system. */
struct VkInstance_T;
struct VkPhysicalDevice_T;
struct VkDevice_T;
struct VkQueue_T;
struct VkPipelineCache_T;
struct VkBuffer_T;
struct VkCommandBuffer_T;
struct VkDeviceCreateInfo;

typedef struct anyattn_vulkan_engine {
  size_t size;
  struct VkInstance_T* instance; /* It has Vulkan 1.1 or later, and comes from the system's loader. */
  struct VkPhysicalDevice_T* physical_device;
  struct VkDevice_T* device;
  /* Copies, and calls that have no stream, submit to it before they return. No other thread may use it meanwhile. */
  struct VkQueue_T* queue;
  /* This may be NULL. Kernels that need optional features are offered only if it enables them. */
  const struct VkDeviceCreateInfo* created_with;
  struct VkPipelineCache_T* pipeline_cache; /* It may be NULL, and must not be EXTERNALLY_SYNCHRONIZED. */
  uint32_t queue_family;                    /* `queue` and the command buffers belong to it. */
  uint32_t reserved;                        /* It must be zero. */
} anyattn_vulkan_engine;

/* Close the device, and destroy its plans, before the VkDevice. A plan may test its kernel on a short-lived VkDevice of
 * anyattn's own. */
ANYATTN_API anyattn_status anyattn_vulkan_device_adopt(const anyattn_vulkan_engine* engine, anyattn_device** device);

/* Gives a handle for a tensor's `data` or a workspace, until anyattn_buffer_free. `bytes` is a multiple of 16, and at
 * most the buffer's size. The buffer needs the storage usage, and for uploads and downloads the transfer usages. */
ANYATTN_API anyattn_status anyattn_vulkan_buffer_adopt(anyattn_device* device, struct VkBuffer_T* buffer,
                                                       uint64_t bytes, void** handle);

/* Gives a launch's `stream` for a command buffer that is being recorded, outside a render pass. Calls with it only
 * record. Each replaces the compute pipeline and descriptor set 0, and begins with a barrier against earlier compute
 * shaders and transfers; the barrier after the last is the engine's. The command buffer may be submitted many times. */
ANYATTN_API anyattn_status anyattn_vulkan_stream_open(anyattn_device* device, struct VkCommandBuffer_T* commands,
                                                      void** stream);

/* Frees the descriptors and scratch memory of what was recorded, so the command buffer must have run for the last time.
 */
ANYATTN_API void anyattn_vulkan_stream_close(anyattn_device* device, void* stream);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
