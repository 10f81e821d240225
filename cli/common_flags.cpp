#include "cli/common_flags.hpp"

#include <algorithm>

#include "cli/failure.hpp"

namespace anyattn::cli {

FlagGroup attention_flags(Options& options) {
  return {"Attention",
          {{"--layout", "bhsd|bshd", options.layout, "Order of the axes of q, k, v and out (default: bhsd)"},
           {"--causal", options.causal, "Hide the keys after each query's position"},
           {"--window-left", "N", options.window.left, "Hide the keys more than N before each query's position"},
           {"--window-right", "N", options.window.right, "Hide the keys more than N after each query's position"},
           {"--q-offset", "N", options.q_offset, "Position of the first query (default: the last sees the last key)"},
           {"--scale", "X", options.scale, "Factor of the scores (default: 1 / sqrt(head dim))"},
           {"--softcap", "X", options.softcap, "Replace each score s by X * tanh(s / X)"},
           {"--dropout", "P", options.dropout, "Drop each weight with probability P"},
           {"--seed", "N", options.seed, "Seed of all that is random (default: 0)"},
           {"--deterministic", options.deterministic, "Make backward give the same bits on every run"},
           {"--batch-invariant", options.batch_invariant, "Make a row's forward bits the same in any batch"}}};
}

Device open_device(const std::string& name) {
  const std::string backend = lowercase(name.substr(0, name.find(':')));
  bool is_known = backend == "best";
  for (size_t index = 0; index < anyattn_backend_count(); ++index) is_known |= backend == anyattn_backend_name(index);
  return Device::open(is_known ? lowercase(name) : name);  // an unknown name is reported as it was typed
}

FlagGroup DeviceFlags::flags(Options& options, const std::string& default_device) {
  return {"Device",
          {{"--device", "NAME", name, concat("best, or a name from `anyattn devices` (default: ", default_device, ')')},
           {"--threads", "N", threads, "CPU threads (default: OMP_NUM_THREADS, or else all that this process may use)"},
           {"--kernel", "NAME", options.kernel, "Force a kernel from `anyattn devices`"},
           {"--block-q", "N", options.block_q, "Force the queries per tile"},
           {"--block-kv", "N", options.block_kv, "Force the keys per tile"}}};
}

Device DeviceFlags::open() const {
  if (threads) set_num_threads(*threads);
  return open_device(name.empty() ? "best" : name);
}

FlagGroup ShapeFlags::flags() {
  return {"Shape",
          {{"--shape", "B,H,L,D", shape_, "Batch, heads, queries and head dim, whatever the layout"},
           {"--kv-heads", "N", kv_heads_, "Heads of k and v (default: H)"},
           {"--kv-len", "N", kv_len_, "Keys (default: L)"},
           {"--value-dim", "N", value_dim_, "Head dim of v and out (default: D)"}}};
}

std::optional<Sizes> ShapeFlags::sizes() const {
  if (shape_.empty()) {
    if (kv_heads_ || kv_len_ || value_dim_) refuse("--kv-heads, --kv-len and --value-dim need --shape");
    return std::nullopt;
  }
  if (shape_.size() != 4) refuse("--shape has ", shape_.size(), " numbers, but needs 4: B,H,L,D");
  const Sizes sizes{.batch = shape_[0],
                    .heads = shape_[1],
                    .kv_heads = kv_heads_.value_or(shape_[1]),
                    .q_len = shape_[2],
                    .kv_len = kv_len_.value_or(shape_[2]),
                    .head_dim = shape_[3],
                    .value_dim = value_dim_.value_or(shape_[3])};
  const int64_t least =
      std::min({sizes.batch, sizes.heads, sizes.kv_heads, sizes.q_len, sizes.kv_len, sizes.head_dim, sizes.value_dim});
  if (least < 1) refuse("the shape has a size of ", least, ", but each must be at least 1");
  return sizes;
}

}  // namespace anyattn::cli
