#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace anyattn::drivers::vulkan {

// For these sizes of float, a device lets a shader ask that infinities, NaNs and signed zeros keep their meaning.
// Unless it asks, the device's compiler may assume that there are none.
struct PreservedFloats {
  bool f16 = false;
  bool f32 = false;
};

// Returns the module with the execution mode SignedZeroInfNanPreserve for those sizes. The mode cannot be compiled in,
// since the module would then be invalid on the other devices.
std::vector<uint32_t> preserving(std::span<const uint32_t> module, PreservedFloats floats);

}  // namespace anyattn::drivers::vulkan
