#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "os/folders.hpp"

namespace anyattn::os {

namespace fs = std::filesystem;

// A program with raised privileges must not write where its caller says.
fs::path path_in_variable(const char* name) {
  if (getuid() != geteuid() || getgid() != getegid()) return {};
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): Nothing here sets it.
  return value == nullptr ? "" : value;
}

// sudo may keep the caller's HOME, where folders of root's would get in that user's way.
fs::path user_cache_folder() {
  if (fs::path named = path_in_variable("XDG_CACHE_HOME"); named.is_absolute()) return named;
  const fs::path home = path_in_variable("HOME");
  struct stat status{};
  if (!home.is_absolute() || stat(home.c_str(), &status) != 0 || status.st_uid != geteuid()) return {};
#ifdef __APPLE__
  return home / "Library/Caches";
#else
  return home / ".cache";
#endif
}

bool is_private(const fs::path& folder) {
  struct stat status{};
  if (stat(folder.c_str(), &status) != 0) return false;
  // Many systems give each user a group of their own, and let it write in every new folder.
  const bool others_write =
      (status.st_mode & S_IWOTH) != 0 || ((status.st_mode & S_IWGRP) != 0 && status.st_gid != getegid());
  return S_ISDIR(status.st_mode) && status.st_uid == geteuid() && !others_write;
}

bool make_private_folder(const fs::path& folder) {
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno == ENOENT && folder.has_relative_path()) {
    make_private_folder(folder.parent_path());
    mkdir(folder.c_str(), S_IRWXU);
  }
  return is_private(folder);
}

}  // namespace anyattn::os
