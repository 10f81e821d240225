#include "drivers/disk_cache.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include "os/folders.hpp"

namespace anyattn::drivers {
namespace {

namespace fs = std::filesystem;

// The user may name a folder that holds other things, so no file without this extension is ever removed.
constexpr const char* kExtension = ".anyattn-pipeline";

// Eviction reads the whole folder, so after a process's first store it waits for this fraction of the limit.
constexpr uint64_t kEvictionsPerLimit = 16;

std::string hash_of(std::string_view bytes) { return fmt::format("{:016x}", std::hash<std::string_view>()(bytes)); }

// A file begins with this. A driver trusts the code that it is given, so it must never see a damaged file, or another
// key's.
std::string header_of(std::string_view key, std::string_view value) { return hash_of(key) + hash_of(value); }

}  // namespace

DiskCache::DiskCache(fs::path folder, uint64_t most_bytes)
    : folder_(std::move(folder)), most_bytes_(most_bytes), bytes_since_eviction_(most_bytes) {}

fs::path DiskCache::usual_folder() {
  const fs::path named = os::path_in_variable("ANYATTN_PIPELINE_CACHE");
  if (named == "0") return {};
  std::error_code ignored;
  if (!named.empty()) return fs::absolute(named, ignored);
  const fs::path caches = os::user_cache_folder();
  return caches.empty() ? caches : caches / "anyattn";
}

fs::path DiskCache::file_of(std::string_view key) const { return folder_ / (hash_of(key) + kExtension); }

std::string DiskCache::load(std::string_view key) const {
  if (!is_on() || !os::is_private(folder_)) return {};
  const fs::path file = file_of(key);
  std::error_code error;
  const uint64_t bytes = fs::file_size(file, error);  // This fails for anything but a regular file.
  std::string header = header_of(key, "");
  if (error || bytes <= header.size() || bytes > most_bytes_) return {};
  std::string value(bytes - header.size(), '\0');
  std::ifstream stream(file, std::ios::binary);
  stream.read(header.data(), std::ssize(header)).read(value.data(), std::ssize(value));
  if (!stream || header != header_of(key, value)) return {};
  fs::last_write_time(file, fs::file_time_type::clock::now(), error);  // Eviction takes this for its last use.
  return value;
}

// Readers see the old file or the new one. If the machine stops before the data reaches the disk, the header shows it.
void DiskCache::store(std::string_view key, std::string_view value) {
  if (!is_on() || !os::make_private_folder(folder_)) return;
  const fs::path unfinished = folder_ / fmt::format("{}-{}{}", hash_of(key), std::random_device()(), kExtension);
  std::ofstream stream(unfinished, std::ios::binary);
  stream << header_of(key, value) << value;
  stream.close();
  std::error_code error;
  if (stream) fs::rename(unfinished, file_of(key), error);
  if (!stream || error) fs::remove(unfinished, error);
  bytes_since_eviction_ += value.size();
  if (bytes_since_eviction_ > most_bytes_ / kEvictionsPerLimit) {
    bytes_since_eviction_ = 0;
    evict();
  }
}

// Keeps the files that were used last. Another process may be removing the same ones.
void DiskCache::evict() const {
  struct File {
    fs::file_time_type used;
    uint64_t bytes;
    fs::path path;
  };
  std::vector<File> files;
  std::error_code error;
  for (fs::directory_iterator each(folder_, error), end; !error && each != end; each.increment(error)) {
    if (each->path().extension() != kExtension) continue;
    std::error_code gone;
    const File file{each->last_write_time(gone), each->file_size(gone), each->path()};
    if (!gone) files.push_back(file);
  }
  std::ranges::sort(files, std::greater(), &File::used);
  uint64_t bytes = 0;
  for (const File& file : files) {
    bytes += file.bytes;
    if (bytes > most_bytes_) fs::remove(file.path, error);
  }
}

}  // namespace anyattn::drivers
