// Holds the values of the flags that several commands share.
#pragma once

#include <anyattn/device.hpp>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace anyattn::cli {

// Takes the name in any case, such as "CUDA:1".
Device open_device(const std::string& name);

struct DeviceFlags {
  std::string name;  // It is empty when --device was not given.
  std::optional<int32_t> threads;

  // Opens the device, and also sizes the CPU's pool.
  [[nodiscard]] Device open() const;
};

struct Sizes {
  int64_t batch, heads, kv_heads, q_len, kv_len, head_dim, value_dim;
};

struct ShapeFlags {
  std::vector<int32_t> shape;
  std::optional<int32_t> kv_heads, kv_len, value_dim;

  // Returns nothing if --shape was not given.
  [[nodiscard]] std::optional<Sizes> sizes() const;
};

}  // namespace anyattn::cli
