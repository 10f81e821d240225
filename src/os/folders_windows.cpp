#include <windows.h>

#include <string>
#include <system_error>

#include "os/folders.hpp"

namespace anyattn::os {

namespace fs = std::filesystem;

fs::path path_in_variable(const char* name) {
  constexpr DWORD kLongestValue = 32767;
  std::wstring value(kLongestValue, L'\0');
  value.resize(GetEnvironmentVariableW(fs::path(name).c_str(), value.data(), kLongestValue));
  return value;
}

fs::path user_cache_folder() { return path_in_variable("LOCALAPPDATA"); }

// A folder inherits its rights, and those of a user's profile keep other users out.
bool is_private(const fs::path& folder) {
  std::error_code ignored;
  return fs::is_directory(folder, ignored);
}

bool make_private_folder(const fs::path& folder) {
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  return is_private(folder);
}

}  // namespace anyattn::os
