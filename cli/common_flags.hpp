// The flags that several commands share.
#pragma once

#include <anyattn/device.hpp>
#include <anyattn/options.hpp>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/flag.hpp"

namespace anyattn::cli {

// --layout, --causal, the window, --q-offset, --scale, --softcap, --dropout, --seed, --deterministic and
// --batch-invariant.
FlagGroup attention_flags(Options& options);

// Takes the name in any case, such as "CUDA:1".
Device open_device(const std::string& name);

// --device, --threads, --kernel, --block-q and --block-kv.
struct DeviceFlags {
  std::string name;  // empty when not given
  std::optional<int32_t> threads;

  FlagGroup flags(Options& options, const std::string& default_device = "best");

  // Also sizes the CPU's pool.
  [[nodiscard]] Device open() const;
};

struct Sizes {
  int64_t batch, heads, kv_heads, q_len, kv_len, head_dim, value_dim;
};

// --shape, --kv-heads, --kv-len and --value-dim.
class ShapeFlags {
 public:
  FlagGroup flags();

  // Empty without --shape.
  [[nodiscard]] std::optional<Sizes> sizes() const;

 private:
  std::vector<int32_t> shape_;
  std::optional<int32_t> kv_heads_, kv_len_, value_dim_;
};

}  // namespace anyattn::cli
