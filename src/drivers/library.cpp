#include "drivers/library.hpp"

#include "core/error.hpp"
#include "os/process.hpp"

namespace anyattn::drivers {
namespace {

Finder finder_in(void* library, const std::string& file) {
  return [library, file](const char* name) {
    void* address = os::find_function(library, name);
    if (address == nullptr) throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, fmt::format("{} has no {}", file, name));
    return address;
  };
}

}  // namespace

Finder load_library(const std::vector<std::string>& files, const std::string& what) {
  std::string first_failure;
  for (const std::string& file : files) {
    os::Library library = os::open_library(os::own_folder() + file);
    if (library.handle == nullptr) library = os::open_library(file);
    if (library.handle != nullptr) return finder_in(library.handle, file);
    if (first_failure.empty()) first_failure = library.failure;
  }
  throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, what + " did not load: " + first_failure);
}

}  // namespace anyattn::drivers
