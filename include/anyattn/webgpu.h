/* Runs anyattn on an engine's own WebGPU device and buffers, with no copy. The engine must use wgpu-native 27. */
#ifndef ANYATTN_WEBGPU_H
#define ANYATTN_WEBGPU_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this header is C. */
#include <anyattn/anyattn.h>

#ifdef __cplusplus
extern "C" {
#endif

/* webgpu.h's WGPUDevice and WGPUBuffer point to these. */
struct WGPUDeviceImpl;
struct WGPUBufferImpl;

typedef struct anyattn_webgpu_engine {
  size_t size;
  struct WGPUDeviceImpl* device; /* It has at least WebGPU's default limits. */
  /* Gives the address of a function, such as "wgpuDevicePoll", in the copy of wgpu-native that made the device. NULL
   * looks among the program's dynamic symbols, which serves when it is linked to the shared library. */
  void* (*find_function)(const char* name);
} anyattn_webgpu_engine;

/* Holds a reference to the device until anyattn_device_close. Each call submits its work to the device's queue before
 * it returns. Error scopes belong to the whole device, so no other thread may use it during a call, and
 * callbacks that fall due then run on a thread of anyattn's. */
ANYATTN_API anyattn_status anyattn_webgpu_device_adopt(const anyattn_webgpu_engine* engine, anyattn_device** device);

/* Gives a handle for a tensor's `data`, which holds a reference to the buffer until anyattn_buffer_free. The buffer
 * must be that device's, have the usage Storage and a size that is a multiple of 16, and be unmapped. */
ANYATTN_API anyattn_status anyattn_webgpu_buffer_adopt(anyattn_device* device, struct WGPUBufferImpl* buffer,
                                                       void** handle);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
