#pragma once

#include <filesystem>
#include <vector>

namespace anyattn::cli::os {

// While this lives, a POSIX signal that ends the process removes a file first. There is one at a time.
class RemoveOnSignal {
 public:
  explicit RemoveOnSignal(const std::filesystem::path& path);
  RemoveOnSignal(const RemoveOnSignal&) = delete;
  RemoveOnSignal& operator=(const RemoveOnSignal&) = delete;
  ~RemoveOnSignal();

 private:
  std::vector<int> handled_;
};

}  // namespace anyattn::cli::os
