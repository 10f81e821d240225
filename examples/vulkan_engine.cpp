// Decodes on an engine's own Vulkan device and buffer. The call is recorded once into the engine's command buffer,
// which is submitted again for each token, since the cache's length is read on the device.
#include <anyattn/vulkan.h>

#include <algorithm>
#include <anyattn/anyattn.hpp>
#include <bit>
#include <cmath>
#include <iostream>

#include "random_values.hpp"
#include "small_vulkan.hpp"

namespace {

using anyattn::check;
using anyattn::DType;
using anyattn::View;

constexpr int kHeads = 4;
constexpr int kDim = 64;
constexpr int kCapacity = 512;

// The operands lie in one buffer at these offsets, which are counted in floats.
constexpr size_t kQ = 0;
constexpr size_t kK = kQ + kHeads * kDim;
constexpr size_t kV = kK + kCapacity * kDim;
constexpr size_t kLength = kV + kCapacity * kDim;
constexpr size_t kOut = kLength + 4;
constexpr size_t kEnd = kOut + kHeads * kDim;

anyattn::Operands operands_in(const void* buffer) {
  const auto rows = [&](size_t first, int heads, int length) {
    return View(buffer, DType::f32, {1, heads, length, kDim}, {0, length * kDim, kDim, 1}, first * sizeof(float));
  };
  return {.q = rows(kQ, kHeads, 1),
          .k = rows(kK, 1, kCapacity),
          .v = rows(kV, 1, kCapacity),
          .out = rows(kOut, kHeads, 1),
          .kv_lengths = View(buffer, DType::i32, {1}, {1}, kLength * sizeof(float))};
}

anyattn::Device adopt(const Engine& engine) {
  const anyattn_vulkan_engine objects{.size = sizeof objects,
                                      .instance = engine.instance,
                                      .physical_device = engine.physical_device,
                                      .device = engine.device,
                                      .queue = engine.queue,
                                      .queue_family = engine.queue_family};
  anyattn_device* device = nullptr;
  check(anyattn_vulkan_device_adopt(&objects, &device));
  return anyattn::Device(device);
}

bool matches_the_cpu(std::span<const float> values) {
  std::vector<float> copy(values.begin(), values.end());
  anyattn::Attention(anyattn::Device::open("cpu"), {}).run(anyattn::Pass::forward, operands_in(copy.data()));
  return std::ranges::equal(values.subspan(kOut), std::span(copy).subspan(kOut),
                            [](float a, float b) { return std::abs(a - b) < 1e-4F; });
}

}  // namespace

int main() try {
  Engine engine;
  const MappedBuffer memory = engine.buffer_of(kEnd);
  const anyattn::Device device = adopt(engine);
  void* buffer = nullptr;
  check(anyattn_vulkan_buffer_adopt(device.c(), memory.buffer, memory.values.size_bytes(), &buffer));
  const anyattn::Plan plan(device, anyattn::Pass::forward, {}, operands_in(buffer));
  const anyattn::Buffer workspace(device, plan.workspace_bytes());

  engine.begin();
  void* stream = nullptr;
  check(anyattn_vulkan_stream_open(device.c(), engine.commands, &stream));
  plan.run(operands_in(buffer), {.stream = stream, .workspace = workspace.data(), .workspace_bytes = workspace.size()});
  engine.end();

  bool same = true;
  for (const int32_t length : {1, 200, 201, kCapacity}) {
    std::ranges::copy(random_values(kEnd, length), memory.values.begin());
    memory.values[kLength] = std::bit_cast<float>(length);
    engine.submit_and_wait();
    same = same && matches_the_cpu(memory.values);
  }
  anyattn_vulkan_stream_close(device.c(), stream);
  anyattn_buffer_free(device.c(), buffer);
  std::cout << "On " << device.description() << ", with kernel " << plan.kernel() << ", the submissions "
            << (same ? "match" : "differ from") << " the CPU\n";
  return same ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
