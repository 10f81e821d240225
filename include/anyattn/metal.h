/* Runs anyattn on an engine's own Metal queue, buffers and encoder, with no copy. Pass metal-cpp's pointers as they
 * are, and Objective-C's with (__bridge void*). This back end has not yet run on Apple hardware. */
#ifndef ANYATTN_METAL_H
#define ANYATTN_METAL_H

#include <anyattn/anyattn.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Takes an MTLCommandQueue, and with it its MTLDevice, and holds a reference until anyattn_device_close. It runs the
 * self-test. A call that has no stream commits command buffers of its own to this queue. */
ANYATTN_API anyattn_status anyattn_metal_device_adopt(void* command_queue, anyattn_device** device);

/* Takes an MTLBuffer of that device, whose length is a multiple of 16. Gives a handle for a tensor's `data`, which
 * holds a reference until anyattn_buffer_free. A buffer whose hazards Metal does not track must be used with a stream.
 */
ANYATTN_API anyattn_status anyattn_metal_buffer_adopt(anyattn_device* device, void* buffer, void** handle);

/* Takes an MTLComputeCommandEncoder of the engine's command buffer, and gives a launch's `stream`. Calls with it only
 * encode: they replace the pipeline state and buffers 0 to 8, and in a concurrent encoder put a barrier before what
 * must wait, though not after their last dispatch. The engine ends the encoder and commits. */
ANYATTN_API anyattn_status anyattn_metal_stream_open(anyattn_device* device, void* encoder, void** stream);

/* A command buffer that does not retain its references must have completed first. */
ANYATTN_API void anyattn_metal_stream_close(anyattn_device* device, void* stream);

#ifdef __cplusplus
}
#endif

#endif
