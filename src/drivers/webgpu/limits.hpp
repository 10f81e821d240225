// This turns a WebGPU device's limits into capabilities, for wgpu-native and for a browser alike.
#pragma once

#include <algorithm>
#include <string>

#include "drivers/apple.hpp"
#include "drivers/driver.hpp"
#include "drivers/usable.hpp"

namespace anyattn::drivers::webgpu {

// `limits` has WebGPU's members. This throws if one that the programs need is below its default.
template <class Limits>
Capabilities capabilities_of(const Limits& limits, Kind kind, const std::string& name) {
  const auto require = [&](const char* limit, uint64_t value, uint64_t least) {
    require_of(name, value >= least, fmt::format("has a {} of {}, but anyattn needs {}", limit, value, least));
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
          .max_threads = threads,
          .compute_units = cores_of_large_apple_gpu(name)};
}

}  // namespace anyattn::drivers::webgpu
