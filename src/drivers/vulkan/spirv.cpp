#include "drivers/vulkan/spirv.hpp"

#include <cstring>
#include <string_view>

namespace anyattn::drivers::vulkan {
namespace {

using Words = std::vector<uint32_t>;

// These numbers come from the SPIR-V specification. An instruction's first word holds its length in words above its
// opcode.
constexpr size_t kHeaderWords = 5;
constexpr uint32_t kOpExtension = 10;
constexpr uint32_t kOpEntryPoint = 15;
constexpr uint32_t kOpExecutionMode = 16;
constexpr uint32_t kOpCapability = 17;
constexpr uint32_t kPreserveMode = 4461;
constexpr uint32_t kPreserveCapability = 4466;

void append(Words& module, uint32_t opcode, const Words& operands) {
  module.push_back(static_cast<uint32_t>(operands.size() + 1) << 16 | opcode);
  module.insert(module.end(), operands.begin(), operands.end());
}

Words literal(std::string_view text) {
  Words words(text.size() / sizeof(uint32_t) + 1);
  std::memcpy(words.data(), text.data(), text.size());
  return words;
}

}  // namespace

// A module begins with its capabilities and then its extensions. Its execution modes follow its one entry point.
Words preserving(std::span<const uint32_t> module, PreservedFloats floats) {
  if (!floats.f16 && !floats.f32) return {module.begin(), module.end()};
  Words result(module.begin(), module.begin() + kHeaderWords);
  bool has_declared = false;
  for (size_t at = kHeaderWords; at < module.size(); at += module[at] >> 16) {
    const std::span instruction = module.subspan(at, module[at] >> 16);
    const uint32_t opcode = instruction[0] & 0xffffU;
    if (opcode != kOpCapability && !has_declared) {
      append(result, kOpCapability, {kPreserveCapability});
      append(result, kOpExtension, literal("SPV_KHR_float_controls"));
      has_declared = true;
    }
    result.insert(result.end(), instruction.begin(), instruction.end());
    if (opcode != kOpEntryPoint) continue;
    const uint32_t function = instruction[2];
    if (floats.f16) append(result, kOpExecutionMode, {function, kPreserveMode, 16});
    if (floats.f32) append(result, kOpExecutionMode, {function, kPreserveMode, 32});
  }
  return result;
}

}  // namespace anyattn::drivers::vulkan
