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

Library::Library(const std::string& file, const std::string& what) : file_(file) {
  for (const std::string& path : {own_folder() + file, file}) {
    handle_ = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
  }
  throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, fmt::format("{} did not load: {}", what, dlerror()));
}

void* Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, fmt::format("{} has no {}", file_, name));
  return address;
}

}  // namespace anyattn::drivers
