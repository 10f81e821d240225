// Reads and writes files on disk. A path that cannot be used is a Refusal; a write that fails later is a
// std::system_error.
#pragma once

#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

#include "cli/files/signal_cleanup.hpp"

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
// a hidden file in the same folder, which an exception or a fatal signal removes.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  void commit();

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_, temporary_;
  RemoveOnSignal remove_on_signal_;
  std::FILE* file_ = nullptr;
};

}  // namespace anyattn::cli
