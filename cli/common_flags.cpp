#include "cli/common_flags.hpp"

#include <algorithm>

#include "cli/failure.hpp"

namespace anyattn::cli {

Device open_device(const std::string& name) {
  const std::string backend = lowercase(name.substr(0, name.find(':')));
  bool is_known = backend == "best";
  for (size_t index = 0; index < anyattn_backend_count(); ++index) is_known |= backend == anyattn_backend_name(index);
  return Device::open(is_known ? lowercase(name) : name);  // An unknown name is reported as it was typed.
}

Device DeviceFlags::open() const {
  if (threads) set_num_threads(*threads);
  return open_device(name.empty() ? "best" : name);
}

std::optional<Sizes> ShapeFlags::sizes() const {
  if (shape.empty()) {
    if (kv_heads || kv_len || value_dim) refuse("--kv-heads, --kv-len and --value-dim need --shape");
    return std::nullopt;
  }
  if (shape.size() != 4) refuse("--shape has {} numbers, but needs 4: B,H,L,D", shape.size());
  const Sizes sizes{.batch = shape[0],
                    .heads = shape[1],
                    .kv_heads = kv_heads.value_or(shape[1]),
                    .q_len = shape[2],
                    .kv_len = kv_len.value_or(shape[2]),
                    .head_dim = shape[3],
                    .value_dim = value_dim.value_or(shape[3])};
  const int64_t least =
      std::min({sizes.batch, sizes.heads, sizes.kv_heads, sizes.q_len, sizes.kv_len, sizes.head_dim, sizes.value_dim});
  if (least < 1) refuse("the shape has a size of {}, but each must be at least 1", least);
  return sizes;
}

}  // namespace anyattn::cli
