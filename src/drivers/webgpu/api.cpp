#include "drivers/webgpu/api.hpp"

#include <sstream>

#include "core/error.hpp"

namespace anyattn::drivers::webgpu {
namespace {

constexpr uint32_t kMajorVersion = 27;

template <class Function>
Function required(const std::function<void*(const char*)>& find, const char* name) {
  void* address = find(name);
  if (address == nullptr)
    throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, fmt::format("wgpu-native's {} was not found", name));
  return reinterpret_cast<Function>(address);
}

}  // namespace

Api::Api(const std::function<void*(const char*)>& find) {
  const uint32_t major = required<decltype(&wgpuGetVersion)>(find, "wgpuGetVersion")() >> 24;
  if (major != kMajorVersion) {
    throw core::Error(ANYATTN_DEVICE_UNAVAILABLE,
                      fmt::format("wgpu-native is version {}, but anyattn needs {}", major, kMajorVersion));
  }
#define ANYATTN_FUNCTION(name) name = required<decltype(name)>(find, #name);
  ANYATTN_WEBGPU_FUNCTIONS(ANYATTN_FUNCTION)
#undef ANYATTN_FUNCTION
}

std::string text_of(WGPUStringView view) {
  if (view.data == nullptr) return "";
  std::istringstream words(view.length == WGPU_STRLEN ? std::string(view.data) : std::string(view.data, view.length));
  std::string line;
  for (std::string word; words >> word;) line += line.empty() ? word : " " + word;
  return line;
}

}  // namespace anyattn::drivers::webgpu
