#include "cli/common_flags.hpp"

#include <algorithm>
#include <tuple>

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

std::optional<Encoding> quantised_encoding(const std::string& name) {
  for (const Encoding& encoding : testkit::kQuantised) {
    if (encoding.name() == lowercase(name)) return encoding;
  }
  return std::nullopt;
}

Formats Formats::over(const Formats& defaults) const {
  const Formats base = q ? Formats{q, q, q} : defaults;
  return {base.q, k ? k : base.k, v ? v : base.v};
}

void Formats::require_whole_blocks(const Sizes& sizes) const {
  for (const auto& [name, format, dim] : {std::tuple{"k", k, sizes.head_dim}, {"v", v, sizes.value_dim}}) {
    if (!format || !format->has_blocks() || dim % testkit::kBlockElements == 0) continue;
    refuse("{} has head dim {}, but a {} row is whole blocks of {}", name, dim, format->name(),
           testkit::kBlockElements);
  }
}

void Formats::name_blocks_in(Options& options) const {
  if (k) options.k_format = k->format;
  if (v) options.v_format = v->format;
}

std::optional<Sizes> ShapeFlags::sizes() const {
  if (top_k && *top_k < 0) refuse("--top-k is {}, but must be 0 or more", *top_k);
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
