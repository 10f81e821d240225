// Reads and writes zip archives.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace anyattn::cli {

using ByteSink = std::function<void(std::string_view)>;

inline constexpr size_t kZipChunkBytes = 1 << 17;

struct ZippedFile {
  std::string name;
  uint64_t claimed_size;
  // Passes the data to the sink in chunks, all but the last of kZipChunkBytes. It then refuses data that is damaged.
  std::function<void(const ByteSink&)> unzip;
};

// The results point into `archive`.
std::vector<ZippedFile> list_zip(std::string_view archive);

struct FileToZip {
  std::string name;
  std::function<std::string()> data;  // It is called in its turn, so that only one is in memory at a time.
};

// Passes the bytes of an uncompressed archive to `write`, piece by piece. Its files are dated 1 January 1980, as
// NumPy's are, so that equal results give equal archives.
void write_zip(std::span<const FileToZip> files, const ByteSink& write);

}  // namespace anyattn::cli
