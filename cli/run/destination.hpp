#pragma once

#include <anyattn/tensor.hpp>
#include <cstdint>
#include <string>
#include <vector>

#include "cli/console.hpp"

namespace anyattn::cli {

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

// This is the file that `anyattn run` writes.
class Destination {
 public:
  // Refuses now, before any work is done, a path that cannot be written or that is one of the inputs.
  Destination(std::string path, const std::vector<std::string>& input_paths);

  // A .npy file holds one tensor.
  [[nodiscard]] bool holds_only_out() const { return format_ == Format::npy; }

  void write(const std::vector<NamedTensor>& results, Console& console) const;

 private:
  enum class Format : uint8_t { npy, npz, safetensors };

  std::string path_;
  Format format_ = Format::safetensors;
};

}  // namespace anyattn::cli
