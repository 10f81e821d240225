#include "testkit/case.hpp"

#include <fmt/format.h>

#include <numeric>
#include <utility>

namespace anyattn::testkit {
namespace {

std::string unless_equal(int value, int usual, const char* separator) {
  return value == usual ? "" : fmt::format("{}{}", separator, value);
}

std::string bound_text(const std::optional<int32_t>& bound) { return bound ? std::to_string(*bound) : ""; }

std::vector<int32_t> offsets_of(const std::vector<int32_t>& lengths) {
  std::vector<int32_t> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

}  // namespace

std::string axis_letters(AxisSet axes) {
  std::string letters = "bhqk";
  for (size_t axis = 0; axis < letters.size(); ++axis) {
    if (!has_axis(axes, axis)) letters[axis] = '1';
  }
  return letters;
}

bool Case::has_backward() const {
  return !forward_only && lse && is_attention() && !paging && q_dtype() == dtype && out_dtype() == dtype;
}

Index Case::query_extents(int64_t columns) const {
  return {lengths.cu_seqlens_q.empty() ? sizes.batch : 1, sizes.heads, sizes.q_len, columns};
}

Index Case::key_extents(int64_t columns) const {
  return {lengths.cu_seqlens_k.empty() ? sizes.batch : 1, sizes.kv_heads, sizes.kv_len, columns};
}

Index Case::cache_extents(int64_t columns) const {
  if (append) return {append->pages, sizes.kv_heads, append->page_size, columns};
  if (!paging) return key_extents(columns);
  return {row_count(table_extents()) + 2, sizes.kv_heads, paging->size, columns};
}

Index Case::table_extents() const { return {sizes.batch, 1, paging ? sizes.kv_len / paging->size : 0, 1}; }

Index Case::pair_extents(AxisSet axes) const {
  Index extents{sizes.batch, sizes.heads, sizes.q_len, sizes.kv_len};
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (!has_axis(axes, axis)) extents[axis] = 1;
  }
  return extents;
}

const Storage& Case::storage_for(const std::string& operand) const {
  const auto found = storage_of.find(operand);
  return found == storage_of.end() ? storage : found->second;
}

uint64_t Case::data_seed() const {
  uint64_t hash = 0xcbf29ce484222325U ^ seed;  // This is the FNV-1a hash.
  for (const char letter : name) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001b3U;
  return hash;
}

Case varlen(Case spec, const std::vector<int32_t>& q_lengths, const std::vector<int32_t>& kv_lengths) {
  spec.sizes.batch = static_cast<int>(q_lengths.size());
  spec.lengths.cu_seqlens_q = offsets_of(q_lengths);
  spec.sizes.q_len = spec.lengths.cu_seqlens_q.back();
  if (kv_lengths.empty()) return spec;
  spec.lengths.cu_seqlens_k = offsets_of(kv_lengths);
  spec.sizes.kv_len = spec.lengths.cu_seqlens_k.back();
  return spec;
}

Case paged(Case spec, const Paging& paging) {
  const int capacity = (spec.sizes.kv_len + paging.size - 1) / paging.size * paging.size;
  if (capacity != spec.sizes.kv_len && spec.lengths.kv_lengths.empty()) {
    spec.lengths.kv_lengths.assign(spec.sizes.batch, spec.sizes.kv_len);
  }
  spec.sizes.kv_len = capacity;
  spec.paging = paging;
  return spec;
}

std::string describe(const Case& spec) {
  const Sizes& sizes = spec.sizes;
  const Options& options = spec.options;
  const Window& window = options.window;
  std::string result =
      fmt::format("B{} H{}{} L{}{} D{}{} {}", sizes.batch, sizes.heads, unless_equal(sizes.kv_heads, sizes.heads, "/"),
                  sizes.q_len, unless_equal(sizes.kv_len, sizes.q_len, "x"), sizes.head_dim,
                  unless_equal(sizes.value_dim, sizes.head_dim, "/"), name_of(spec.dtype));
  const std::initializer_list<std::pair<bool, std::string>> words = {
      {options.layout == Layout::bshd, "bshd"},
      {options.causal, "causal"},
      {window.left || window.right, fmt::format("window={},{}", bound_text(window.left), bound_text(window.right))},
      {options.q_offset.has_value(), fmt::format("q_offset={}", options.q_offset.value_or(0))},
      {options.scale.has_value(), fmt::format("scale={:g}", options.scale.value_or(0))},
      {options.softcap != 0, "softcap"},
      {options.dropout != 0, "dropout"},
      {options.deterministic, "deterministic"},
      {options.batch_invariant, "batch_invariant"},
      {spec.paging.has_value(), fmt::format("page={}", spec.paging.value_or(Paging()).size)},
      {!spec.lengths.q_lengths.empty(), "q_lengths"},
      {!spec.lengths.kv_lengths.empty(), "kv_lengths"},
      {!spec.lengths.kv_starts.empty(), "kv_starts"},
      {!spec.lengths.q_offsets.empty(), "q_offsets"},
      {!spec.lengths.cu_seqlens_q.empty(), spec.lengths.cu_seqlens_k.empty() ? "packed-q" : "packed"},
      {spec.mask.has_value(), "mask=" + axis_letters(spec.mask ? spec.mask->axes : 0)},
      {spec.bias.has_value(), "bias=" + axis_letters(spec.bias ? spec.bias->axes : 0)},
      {spec.alibi != 0, "alibi"},
      {spec.sinks, "sinks"},
      {spec.d_lse, "d_lse"},
      {spec.device_seed, "device-seed"},
      {spec.q_dtype() != spec.dtype, "f32-q"},
      {spec.out_dtype() != spec.dtype, "f32-out"},
      {!spec.sample.is_whole(), "sampled"},
  };
  for (const auto& [applies, word] : words) {
    if (applies) result += " " + word;
  }
  return result;
}

}  // namespace anyattn::testkit
