#include "drivers/library.hpp"

#include <dlfcn.h>

#include "core/error.hpp"

namespace anyattn::drivers {
namespace {

// Returns the folder of anyattn's library with its last slash, or an empty string.
std::string own_folder() {
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&own_folder), &self) == 0 || self.dli_fname == nullptr) return "";
  const std::string path = self.dli_fname;
  // A relative path would follow the working directory to wherever it has since moved.
  return path.starts_with('/') ? path.substr(0, path.rfind('/') + 1) : "";
}

}  // namespace

Finder load_library(const std::string& file, const std::string& what) {
  void* library = dlopen((own_folder() + file).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, what + " did not load: " + dlerror());
  return [library, file](const char* name) {
    void* address = dlsym(library, name);
    if (address == nullptr) throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, fmt::format("{} has no {}", file, name));
    return address;
  };
}

}  // namespace anyattn::drivers
