// Reads and writes files on disk. A path that cannot be used is a Refusal; a write that fails later is a
// std::system_error.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

#include "cli/os/files.hpp"

namespace anyattn::cli {

// The file is mapped rather than read, so that only the wanted tensors of a large file are touched.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  [[nodiscard]] std::string_view bytes() const { return {static_cast<const char*>(mapping_.get()), size_}; }

 private:
  size_t size_ = 0;
  std::shared_ptr<void> mapping_;
};

// The file appears under its name only when complete, so that a failure never damages an earlier file. Until then it is
// a hidden file in the same folder, which an exception or an interruption removes.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);

  void write(std::span<const std::byte> bytes);
  void commit();

 private:
  std::filesystem::path path_;
  os::Replacement replacement_;
};

}  // namespace anyattn::cli
