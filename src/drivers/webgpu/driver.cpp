#include "drivers/webgpu/driver.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"

namespace anyattn::drivers::webgpu {
namespace {

constexpr size_t kMaxDispatchesPerSubmission = 256;
constexpr uint64_t kClockBytes = 2 * sizeof(uint64_t);
constexpr WGPUBufferUsage kStorage = WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst;

}  // namespace

Capabilities capabilities_of(const WGPULimits& limits, Kind kind, const std::string& name) {
  const auto require = [&](const char* limit, uint64_t value, uint64_t least) {
    if (value >= least) return;
    throw core::Error(ANYATTN_DEVICE_UNAVAILABLE,
                      fmt::format("{} has a {} of {}, but anyattn needs {}", name, limit, value, least));
  };
  const Capabilities defaults;
  const uint32_t threads = std::min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX);
  require("maxStorageBuffersPerShaderStage", limits.maxStorageBuffersPerShaderStage, kStorageBindings);
  require("maxComputeWorkgroupsPerDimension", limits.maxComputeWorkgroupsPerDimension, kMaxGroups);
  require("maxComputeWorkgroupStorageSize", limits.maxComputeWorkgroupStorageSize, defaults.shared_bytes);
  require("largest workgroup", threads, defaults.max_threads);
  return {.kind = kind,
          .language = Language::wgsl,
          .binding_bytes = limits.maxStorageBufferBindingSize,
          .shared_bytes = limits.maxComputeWorkgroupStorageSize,
          .max_threads = threads};
}

WebgpuDriver::WebgpuDriver(const Api& api, Owned<WGPUDevice> device)
    : context_(api, std::move(device)),
      host_uniforms_(kMaxDispatchesPerSubmission * kUniformBytes),
      uniforms_(context_.create_buffer(host_uniforms_.size(), WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst)) {}

std::shared_ptr<Memory> WebgpuDriver::allocate(uint64_t bytes) {
  if (const uint64_t most = limits_of(api(), context_.device()).maxBufferSize; bytes > most) {
    throw core::Error(
        ANYATTN_OUT_OF_MEMORY,
        fmt::format("this WebGPU device cannot allocate {} bytes; its buffers hold at most {}", bytes, most));
  }
  Owned<WGPUBuffer> buffer;
  context_.guarded([&] {
    context_.require_alive();
    buffer = context_.create_buffer(bytes, kStorage);
  });
  return std::make_shared<Buffer>(std::move(buffer));
}

void WebgpuDriver::upload(const Binding& to, const std::byte* host) {
  context_.guarded([&] {
    submit();
    transfers_.upload(to, host);
  });
}

void WebgpuDriver::download(const Binding& from, std::byte* host) {
  context_.guarded([&] {
    submit();
    transfers_.download(from, host);
  });
}

void WebgpuDriver::record(const Command& command) {
  for (Command& each : aliasing_.resolved(command)) {
    std::ranges::copy(std::exchange(each.uniforms, {}), &host_uniforms_[recorded_.size() * kUniformBytes]);
    recorded_.push_back(std::move(each));
    if (recorded_.size() == kMaxDispatchesPerSubmission) submit();
  }
}

// One write and one pass serve all the dispatches. The write is queued too, so earlier work keeps its own uniforms.
void WebgpuDriver::submit() {
  if (recorded_.empty()) return;
  const std::vector<Command> commands = std::exchange(recorded_, {});
  const auto encode = [&](WGPUComputePassEncoder pass) {
    for (size_t index = 0; index < commands.size(); ++index) {
      pipelines_.encode(pass, commands[index], uniforms_.get(), index * kUniformBytes);
    }
  };
  context_.guarded([&] {
    context_.write(uniforms_.get(), 0, std::span(host_uniforms_).first(commands.size() * kUniformBytes));
    submissions_.submit({encode, stamps_.querySet == nullptr ? nullptr : &stamps_});
  });
  stamps_.beginningOfPassWriteIndex = WGPU_QUERY_SET_INDEX_UNDEFINED;
}

void WebgpuDriver::wait() {
  context_.guarded([&] {
    submit();
    submissions_.wait();
  });
}

// The first pass stamps its beginning, and each pass its end.
double WebgpuDriver::time(const std::function<void()>& work) {
  if (api().wgpuDeviceHasFeature(context_.device(), WGPUFeatureName_TimestampQuery) == 0) {
    throw core::Error(ANYATTN_UNSUPPORTED, "this WebGPU device has no clock: it lacks the feature timestamp-query");
  }
  const auto clock = context_.create(api().wgpuDeviceCreateQuerySet, api().wgpuQuerySetRelease,
                                     {.type = WGPUQueryType_Timestamp, .count = 2}, "making a query set");
  submit();
  stamps_ = {.querySet = clock.get(), .beginningOfPassWriteIndex = 0, .endOfPassWriteIndex = 1};
  try {
    work();
    wait();
  } catch (...) {
    stamps_ = {};
    throw;
  }
  const bool has_run = std::exchange(stamps_, {}).beginningOfPassWriteIndex != 0;
  return has_run ? seconds_on(clock.get()) : 0;
}

double WebgpuDriver::seconds_on(WGPUQuerySet clock) {
  const auto resolved = std::make_shared<Buffer>(
      context_.create_buffer(kClockBytes, WGPUBufferUsage_QueryResolve | WGPUBufferUsage_CopySrc));
  submissions_.submit({}, [&](WGPUCommandEncoder encoder) {
    api().wgpuCommandEncoderResolveQuerySet(encoder, clock, 0, 2, handle_of(*resolved), 0);
  });
  std::array<uint64_t, 2> ticks{};
  download({resolved, 0, kClockBytes}, reinterpret_cast<std::byte*>(ticks.data()));
  return static_cast<double>(ticks[1] - ticks[0]) * api().wgpuQueueGetTimestampPeriod(context_.queue()) * 1e-9;
}

}  // namespace anyattn::drivers::webgpu
