#include <fmt/format.h>
#include <malloc.h>
#include <windows.h>

#include <filesystem>
#include <system_error>

#include "os/process.hpp"

namespace anyattn::os {
namespace {

// The library is pinned as it loads, since its threads would outlive a FreeLibrary.
const HMODULE kOwnModule = [] {
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                     reinterpret_cast<const wchar_t*>(&own_folder), &module);
  return module;
}();

}  // namespace

void* allocate_aligned(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }

void free_aligned(void* memory) { _aligned_free(memory); }

// Windows has no fork.
bool on_fork(void (* /*handler*/)()) { return false; }

std::string own_folder() {
  std::wstring path(UNICODE_STRING_MAX_CHARS, L'\0');
  path.resize(GetModuleFileNameW(kOwnModule, path.data(), static_cast<DWORD>(path.size())));
  const std::u8string folder = std::filesystem::path(path).remove_filename().u8string();
  return {folder.begin(), folder.end()};
}

// The flag keeps the working directory and PATH out of the search.
Library open_library(const std::string& file) {
  const std::filesystem::path path(std::u8string(file.begin(), file.end()));
  if (const HMODULE module = LoadLibraryExW(path.c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS)) {
    return {.handle = module, .failure = ""};
  }
  const auto cause = static_cast<int>(GetLastError());
  return {.handle = nullptr, .failure = fmt::format("{}: {}", file, std::system_category().message(cause))};
}

void* find_function(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

}  // namespace anyattn::os
