// These are the system's calls on files. Each throws a std::system_error if it fails.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

namespace anyattn::cli::os {

// Makes the path absolute, and follows its symbolic links. The file need not exist.
std::filesystem::path resolved(const std::filesystem::path& path);

void require_writable(const std::filesystem::path& path);

// Maps a whole file of this size for reading.
std::shared_ptr<void> map_file(const std::filesystem::path& path, size_t size);

// This is a new file that is to replace `target`, and takes that one's permissions. Unless it has done so, it is
// removed with this object, or if the process is interrupted. There is one at a time.
class Replacement {
 public:
  Replacement(const std::filesystem::path& path, const std::filesystem::path& target);
  ~Replacement();

  void write(std::span<const std::byte> bytes);

  // Waits until the data is on the disk, and then renames the file in one step.
  void commit();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace anyattn::cli::os
