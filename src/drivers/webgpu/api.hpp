// This file gives the functions of wgpu-native, and ownership of its objects.
#pragma once

#include <wgpu.h>

#include <string>
#include <string_view>

#include "drivers/library.hpp"

namespace anyattn::drivers::webgpu {

// clang-format off
#define ANYATTN_WEBGPU_FUNCTIONS(X) \
  X(wgpuAdapterGetInfo) X(wgpuAdapterGetLimits) X(wgpuAdapterHasFeature) X(wgpuAdapterInfoFreeMembers) \
  X(wgpuAdapterRelease) X(wgpuAdapterRequestDevice) X(wgpuBindGroupLayoutRelease) X(wgpuBindGroupRelease) \
  X(wgpuBufferAddRef) X(wgpuBufferGetConstMappedRange) X(wgpuBufferGetSize) X(wgpuBufferGetUsage) \
  X(wgpuBufferMapAsync) X(wgpuBufferRelease) X(wgpuBufferUnmap) X(wgpuCommandBufferRelease) \
  X(wgpuCommandEncoderBeginComputePass) X(wgpuCommandEncoderCopyBufferToBuffer) X(wgpuCommandEncoderFinish) \
  X(wgpuCommandEncoderRelease) X(wgpuCommandEncoderResolveQuerySet) X(wgpuComputePassEncoderDispatchWorkgroups) \
  X(wgpuComputePassEncoderEnd) X(wgpuComputePassEncoderRelease) X(wgpuComputePassEncoderSetBindGroup) \
  X(wgpuComputePassEncoderSetPipeline) X(wgpuComputePipelineRelease) X(wgpuCreateInstance) X(wgpuDeviceAddRef) \
  X(wgpuDeviceCreateBindGroup) X(wgpuDeviceCreateBindGroupLayout) X(wgpuDeviceCreateBuffer) \
  X(wgpuDeviceCreateCommandEncoder) X(wgpuDeviceCreateComputePipeline) X(wgpuDeviceCreatePipelineLayout) \
  X(wgpuDeviceCreateQuerySet) X(wgpuDeviceCreateShaderModule) X(wgpuDeviceGetLimits) X(wgpuDeviceGetQueue) \
  X(wgpuDeviceHasFeature) X(wgpuDevicePoll) X(wgpuDevicePopErrorScope) X(wgpuDevicePushErrorScope) \
  X(wgpuDeviceRelease) X(wgpuInstanceEnumerateAdapters) X(wgpuPipelineLayoutRelease) X(wgpuQuerySetRelease) \
  X(wgpuQueueGetTimestampPeriod) X(wgpuQueueRelease) X(wgpuQueueSubmitForIndex) X(wgpuQueueWriteBuffer) \
  X(wgpuShaderModuleRelease)
// clang-format on

// These are the functions of one copy of the library: ours, or the one that made a caller's device.
struct Api {
  // `find` may give null for a missing function. Any version but the one whose structs we were compiled with is
  // refused.
  explicit Api(const Finder& find);

// NOLINTBEGIN(bugprone-macro-parentheses, readability-identifier-naming): The members have WebGPU's names.
#define ANYATTN_FUNCTION(name) decltype(&::name) name = nullptr;
  ANYATTN_WEBGPU_FUNCTIONS(ANYATTN_FUNCTION)
#undef ANYATTN_FUNCTION
  // NOLINTEND(bugprone-macro-parentheses, readability-identifier-naming)
};

template <class Handle>
Owned<Handle> own(Handle handle, void (*release)(Handle)) {
  return {handle, release};
}

inline WGPUStringView view_of(std::string_view text) { return {text.data(), text.size()}; }

// Returns the text, joined into one line.
std::string text_of(WGPUStringView view);

}  // namespace anyattn::drivers::webgpu
