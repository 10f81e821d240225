// An engine that has its own WebGPU device and buffers runs attention on them, with no copy. It links wgpu-native 27.
#include <anyattn/webgpu.h>
#include <wgpu.h>

#include <algorithm>
#include <anyattn/anyattn.hpp>
#include <cmath>
#include <iostream>
#include <vector>

#include "random_values.hpp"

namespace {

constexpr int64_t kHeads = 2;
constexpr int64_t kLength = 100;
constexpr int64_t kDim = 64;
constexpr size_t kCount = kHeads * kLength * kDim;
constexpr size_t kBytes = kCount * sizeof(float);
// wgpu-native calls back as soon as it is done.
constexpr WGPUCallbackMode kAtOnce = WGPUCallbackMode_AllowSpontaneous;

WGPUDevice engines_device() {
  WGPUAdapter adapter = nullptr;
  WGPUDevice device = nullptr;
  const auto keep = []<class Status, class Handle>(Status, Handle made, WGPUStringView, void* to, void*) {
    *static_cast<Handle*>(to) = made;
  };
  const WGPUInstanceExtras extras{.chain = {.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras)},
                                  .backends = WGPUInstanceBackend_Primary};
  const WGPUInstanceDescriptor descriptor{.nextInChain = &extras.chain};
  WGPUInstance instance = wgpuCreateInstance(&descriptor);
  wgpuInstanceRequestAdapter(instance, nullptr,
                             {.mode = kAtOnce, .callback = keep, .userdata1 = static_cast<void*>(&adapter)});
  if (adapter != nullptr) {
    wgpuAdapterRequestDevice(adapter, nullptr,
                             {.mode = kAtOnce, .callback = keep, .userdata1 = static_cast<void*>(&device)});
    wgpuAdapterRelease(adapter);
  }
  wgpuInstanceRelease(instance);
  return device;
}

WGPUBuffer new_buffer(WGPUDevice device, WGPUBufferUsage usage) {
  const WGPUBufferDescriptor descriptor{.usage = usage, .size = kBytes};
  return wgpuDeviceCreateBuffer(device, &descriptor);
}

std::vector<float> read(WGPUDevice device, WGPUQueue queue, WGPUBuffer buffer) {
  WGPUBuffer staging = new_buffer(device, WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst);
  WGPUCommandEncoder encoder = wgpuDeviceCreateCommandEncoder(device, nullptr);
  wgpuCommandEncoderCopyBufferToBuffer(encoder, buffer, 0, staging, 0, kBytes);
  WGPUCommandBuffer commands = wgpuCommandEncoderFinish(encoder, nullptr);
  wgpuQueueSubmit(queue, 1, &commands);
  wgpuBufferMapAsync(staging, WGPUMapMode_Read, 0, kBytes,
                     {.mode = kAtOnce, .callback = [](WGPUMapAsyncStatus, WGPUStringView, void*, void*) {}});
  wgpuDevicePoll(device, /*wait=*/1, nullptr);
  const auto* mapped = static_cast<const float*>(wgpuBufferGetConstMappedRange(staging, 0, kBytes));
  std::vector<float> values(mapped, mapped + kCount);
  wgpuCommandBufferRelease(commands);
  wgpuCommandEncoderRelease(encoder);
  wgpuBufferRelease(staging);
  return values;
}

// Runs self-attention on x and writes the result to out. The work is in the device's queue when this returns.
void attend(WGPUDevice engines, WGPUBuffer x, WGPUBuffer out) {
  const anyattn_webgpu_engine engine{.size = sizeof engine, .device = engines};
  anyattn_device* handle = nullptr;
  anyattn::check(anyattn_webgpu_device_adopt(&engine, &handle));
  const anyattn::Device device(handle);  // A real engine keeps this, and with it the compiled pipelines.

  const auto view = [&](WGPUBuffer buffer) {
    void* data = nullptr;
    anyattn::check(anyattn_webgpu_buffer_adopt(handle, buffer, &data));
    return anyattn::View(data, anyattn::DType::f32, {1, kHeads, kLength, kDim});
  };
  const anyattn::View input = view(x);
  const anyattn::View output = view(out);
  anyattn::Attention(device, {.causal = true})
      .run(anyattn::Pass::forward, {.q = input, .k = input, .v = input, .out = output});
  anyattn_buffer_free(handle, input.data());
  anyattn_buffer_free(handle, output.data());
}

bool matches_the_cpu(const std::vector<float>& x, const std::vector<float>& out) {
  const auto cpu = anyattn::Device::open("cpu");
  const auto input = anyattn::Tensor::from_host(cpu, x, {1, kHeads, kLength, kDim});
  const std::vector<float> expected =
      anyattn::Attention(cpu, {.causal = true}).forward(input, input, input).out.to_host();
  return std::ranges::equal(out, expected, [](float a, float b) { return std::abs(a - b) < 2e-5F; });
}

}  // namespace

int main() try {
  WGPUDevice device = engines_device();
  if (device == nullptr) throw anyattn::Error(ANYATTN_DEVICE_UNAVAILABLE, "WebGPU has no device");
  WGPUQueue queue = wgpuDeviceGetQueue(device);
  WGPUBuffer x = new_buffer(device, WGPUBufferUsage_Storage | WGPUBufferUsage_CopyDst);
  WGPUBuffer out = new_buffer(device, WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc);

  const std::vector<float> values = random_values(kCount, 1);
  wgpuQueueWriteBuffer(queue, x, 0, values.data(), kBytes);
  attend(device, x, out);
  const bool matches = matches_the_cpu(values, read(device, queue, out));
  std::cout << "The engine's buffer " << (matches ? "matches" : "differs from") << " the CPU's result\n";

  wgpuBufferRelease(x);
  wgpuBufferRelease(out);
  wgpuQueueRelease(queue);
  wgpuDeviceRelease(device);
  return matches ? 0 : 1;
} catch (const anyattn::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
