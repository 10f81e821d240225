// Holds the values of the flags that several commands share.
#pragma once

#include <anyattn/device.hpp>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "testkit/encoding.hpp"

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

using testkit::Encoding;

// Returns the quantised encoding of this name, in any case, if there is one.
std::optional<Encoding> quantised_encoding(const std::string& name);

// These are the quantised formats of q, k and v. An operand without one has a float dtype.
struct Formats {
  std::optional<Encoding> q, k, v;

  [[nodiscard]] bool any() const { return q || k || v; }
  // Returns these formats in place of `defaults`. An e4m3 q makes e4m3 the default of k and v.
  [[nodiscard]] Formats over(const Formats& defaults) const;
  // Refuses a head dim that is not whole blocks.
  void require_whole_blocks(const Sizes& sizes) const;
  void name_blocks_in(Options& options) const;
};

struct ShapeFlags {
  std::vector<int32_t> shape;
  std::optional<int32_t> kv_heads, kv_len, value_dim;
  std::optional<int32_t> top_k;

  // Returns nothing if --shape was not given.
  [[nodiscard]] std::optional<Sizes> sizes() const;
};

}  // namespace anyattn::cli
