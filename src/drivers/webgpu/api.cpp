#include "drivers/webgpu/api.hpp"

#include <sstream>

#include "drivers/usable.hpp"

namespace anyattn::drivers::webgpu {
namespace {

constexpr uint32_t kMajorVersion = 27;

template <class Function>
Function required(const Finder& find, const char* name) {
  void* address = find(name);
  require_of("wgpu-native's", address != nullptr, fmt::format("{} was not found", name));
  return reinterpret_cast<Function>(address);
}

}  // namespace

Api::Api(const Finder& find) {
  const uint32_t major = required<decltype(&wgpuGetVersion)>(find, "wgpuGetVersion")() >> 24;
  require_of("wgpu-native", major == kMajorVersion,
             fmt::format("is version {}, but anyattn needs {}", major, kMajorVersion));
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
