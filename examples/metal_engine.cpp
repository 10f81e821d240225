// An engine that has its own Metal queue, buffers and command buffer encodes attention among its own work, with no
// copy.
#define NS_PRIVATE_IMPLEMENTATION
#define MTL_PRIVATE_IMPLEMENTATION
#include <anyattn/metal.h>

#include <Metal/Metal.hpp>
#include <algorithm>
#include <anyattn/anyattn.hpp>
#include <cmath>
#include <iostream>
#include <span>
#include <vector>

#include "random_values.hpp"

namespace {

constexpr int64_t kHeads = 2;
constexpr int64_t kLength = 100;
constexpr int64_t kDim = 64;
constexpr size_t kCount = kHeads * kLength * kDim;

// Runs two layers of self-attention, from x into y and then from y back into x.
void attend_twice(MTL::CommandQueue* queue, MTL::Buffer* x, MTL::Buffer* y) {
  anyattn_device* handle = nullptr;
  anyattn::check(anyattn_metal_device_adopt(queue, &handle));
  const anyattn::Device device(handle);  // A real engine keeps this, and with it the compiled pipelines.
  const auto view = [&](MTL::Buffer* buffer) {
    void* data = nullptr;
    anyattn::check(anyattn_metal_buffer_adopt(handle, buffer, &data));
    return anyattn::View(data, anyattn::DType::f32, {1, kHeads, kLength, kDim});
  };
  const anyattn::View first = view(x);
  const anyattn::View second = view(y);

  MTL::CommandBuffer* commands = queue->commandBuffer();
  MTL::ComputeCommandEncoder* encoder = commands->computeCommandEncoder(MTL::DispatchTypeConcurrent);
  anyattn::Launch launch;
  anyattn::check(anyattn_metal_stream_open(handle, encoder, &launch.stream));
  const anyattn::Attention attention(device, {.causal = true});
  attention.run(anyattn::Pass::forward, {.q = first, .k = first, .v = first, .out = second}, launch);
  attention.run(anyattn::Pass::forward, {.q = second, .k = second, .v = second, .out = first}, launch);
  encoder->endEncoding();
  commands->commit();
  commands->waitUntilCompleted();

  anyattn_metal_stream_close(handle, launch.stream);
  anyattn_buffer_free(handle, first.data());
  anyattn_buffer_free(handle, second.data());
}

bool matches_the_cpu(const std::vector<float>& values, std::span<const float> result) {
  const auto cpu = anyattn::Device::open("cpu");
  const anyattn::Attention attention(cpu, {.causal = true});
  const auto x = anyattn::Tensor::from_host(cpu, values, {1, kHeads, kLength, kDim});
  const anyattn::Tensor y = attention.forward(x, x, x).out;
  const std::vector<float> expected = attention.forward(y, y, y).out.to_host();
  return std::ranges::equal(result, expected, [](float a, float b) { return std::abs(a - b) < 2e-5F; });
}

}  // namespace

int main() try {
  const auto pool = NS::TransferPtr(NS::AutoreleasePool::alloc()->init());
  const auto devices = NS::TransferPtr(MTL::CopyAllDevices());
  if (devices->count() == 0) throw anyattn::Error(ANYATTN_DEVICE_UNAVAILABLE, "Metal has no device");
  auto* device = devices->object<MTL::Device>(0);
  const auto queue = NS::TransferPtr(device->newCommandQueue());
  const auto x = NS::TransferPtr(device->newBuffer(kCount * sizeof(float), MTL::ResourceStorageModeShared));
  const auto y = NS::TransferPtr(device->newBuffer(kCount * sizeof(float), MTL::ResourceStorageModePrivate));

  const std::vector<float> values = random_values(kCount, 1);
  const std::span contents(static_cast<float*>(x->contents()), kCount);
  std::ranges::copy(values, contents.begin());
  attend_twice(queue.get(), x.get(), y.get());
  const bool matches = matches_the_cpu(values, contents);
  std::cout << "The engine's buffer " << (matches ? "matches" : "differs from") << " the CPU's result\n";
  return matches ? 0 : 1;
} catch (const anyattn::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
