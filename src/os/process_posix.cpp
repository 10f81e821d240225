#include <dlfcn.h>
#include <pthread.h>

#include <cstdlib>

#include "os/process.hpp"

namespace anyattn::os {

void* allocate_aligned(size_t alignment, size_t bytes) {
  void* memory = nullptr;
  return posix_memalign(&memory, alignment, bytes) == 0 ? memory : nullptr;
}

void free_aligned(void* memory) { std::free(memory); }

bool on_fork(void (*handler)()) { return pthread_atfork(nullptr, nullptr, handler) == 0; }

std::string own_folder() {
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&own_folder), &self) == 0 || self.dli_fname == nullptr) return "";
  const std::string path = self.dli_fname;
  // A relative path would follow the working directory to wherever it has since moved.
  return path.starts_with('/') ? path.substr(0, path.rfind('/') + 1) : "";
}

Library open_library(const std::string& file) {
  void* const handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  return {.handle = handle, .failure = handle == nullptr ? dlerror() : ""};
}

void* find_function(void* library, const char* name) { return dlsym(library, name); }

}  // namespace anyattn::os
