#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace anyattn::drivers {

// A DiskCache keeps compiled code between processes, in one file for each key. Threads and processes may share its
// folder. Whatever goes wrong with a file or the folder only makes it miss.
class DiskCache {
 public:
  static constexpr uint64_t kUsualBytes = uint64_t{256} << 20;

  // With an empty path it keeps nothing.
  explicit DiskCache(std::filesystem::path folder, uint64_t most_bytes = kUsualBytes);

  // Returns the folder that ANYATTN_PIPELINE_CACHE names, or else one among the user's caches.
  static std::filesystem::path usual_folder();

  [[nodiscard]] bool is_on() const { return !folder_.empty(); }

  // Returns exactly what was stored under the key, or nothing.
  [[nodiscard]] std::string load(std::string_view key) const;
  void store(std::string_view key, std::string_view value);

 private:
  [[nodiscard]] std::filesystem::path file_of(std::string_view key) const;
  void evict() const;

  std::filesystem::path folder_;
  uint64_t most_bytes_;
  std::atomic<uint64_t> bytes_since_eviction_;
};

}  // namespace anyattn::drivers
