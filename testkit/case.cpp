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

Encoding encoding_of(Format format, DType dtype) { return format == Format::by_dtype ? Encoding(dtype) : format; }

// The numbers are no powers of two, and spread N(0, 1) over most of e4m3's range.
void set_scale(double& number, AxisSet& axes, double value, Scaling scaling) {
  number = scaling == Scaling::numbers ? value : 0;
  axes = scaling == Scaling::per_head ? kHeads : 0;
  if (scaling == Scaling::per_sequence) axes = kBatch | kHeads;
}

std::string scales_text(const Case& spec) {
  std::string text;
  for (const ScaledOperand& operand : kScaledOperands) {
    if (spec.options.*operand.number != 0) text += fmt::format(" {}_scale", operand.name);
    const AxisSet axes = spec.scale_axes(operand);
    if (axes != 0) text += fmt::format(" {}={}", operand.scales_name, axis_letters(axes).substr(0, 2));
  }
  return text;
}

}  // namespace

std::string axis_letters(AxisSet axes) {
  std::string letters = "bhqk";
  for (size_t axis = 0; axis < letters.size(); ++axis) {
    if (!has_axis(axes, axis)) letters[axis] = '1';
  }
  return letters;
}

DType Case::q_dtype() const {
  if (e4m3_q) return DType::e4m3;
  return f32_q ? DType::f32 : dtype;
}

Encoding Case::k_encoding() const { return encoding_of(options.k_format, k_dtype.value_or(dtype)); }
Encoding Case::v_encoding() const { return encoding_of(options.v_format, v_dtype.value_or(dtype)); }

DType Case::compute_dtype() const {
  const DType q = q_dtype();
  const Encoding k = k_encoding();
  const Encoding v = v_encoding();
  if (q == DType::e4m3) return DType::bf16;
  if (k.is_quantised()) return q == DType::f32 ? DType::f16 : q;
  const bool holds_v = k != DType::f16 || v == k || v.is_quantised();
  return holds_v && (q == k.dtype || q == DType::f32) ? k.dtype : DType::f32;
}

DType Case::out_dtype() const {
  if (f32_out) return DType::f32;
  return q_dtype() == dtype || !is_attention() ? dtype : compute_dtype();
}

DType Case::bias_dtype() const {
  if (bias && bias->f32) return DType::f32;
  if (bias && bias->f16) return DType::f16;
  return q_dtype() == dtype ? dtype : compute_dtype();
}

bool Case::has_backward() const {
  const bool has_one_dtype = q_dtype() == dtype && k_encoding() == dtype && v_encoding() == dtype &&
                             out_dtype() == dtype && !(bias && bias->f16);
  return !forward_only && lse && is_attention() && !paging && !top_k && has_one_dtype;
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

AxisSet Case::scale_axes(const ScaledOperand& operand) const {
  if (operand.values == &Inputs::q) return q_scales;
  return operand.values == &Inputs::k ? k_scales : v_scales;
}

Index Case::scale_extents(AxisSet axes) const { return {has_axis(axes, 0) ? sizes.batch : 1, sizes.kv_heads, 1, 1}; }

Index Case::pair_extents(AxisSet axes) const {
  Index extents{sizes.batch, sizes.heads, sizes.q_len, sizes.kv_len};
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (!has_axis(axes, axis)) extents[axis] = 1;
  }
  return extents;
}

Index Case::range_extents(const KeyRanges& given) const {
  Index extents = pair_extents(lengths.cu_seqlens_q.empty() ? given.axes : given.axes & ~kBatch);
  extents[3] = int64_t{2} * given.count;
  return extents;
}

Index Case::block_extents(const BlockMask& given) const {
  const auto [batch, heads, rows, keys] = pair_extents(given.axes);
  return {batch, heads, (rows + kMaskBlock - 1) / kMaskBlock, (keys + kMaskBlock - 1) / kMaskBlock};
}

Index Case::relative_extents(const RelativeBias& given) const {
  return {1, sizes.heads, 1, int64_t{2} * given.radius + 1};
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

Case quantised(Case spec, const Encoding& k, const Encoding& v, Scaling scaling) {
  spec.k_dtype = k.dtype;
  spec.v_dtype = v.dtype;
  spec.options.k_format = k.format;
  spec.options.v_format = v.format;
  set_scale(spec.options.k_scale, spec.k_scales, 0.0123F, k == DType::e4m3 ? scaling : Scaling::none);
  set_scale(spec.options.v_scale, spec.v_scales, 0.037F, v == DType::e4m3 ? scaling : Scaling::none);
  return spec;
}

Case fp8(Case spec, Scaling scaling) {
  spec.e4m3_q = true;
  set_scale(spec.options.q_scale, spec.q_scales, 0.021F, scaling);
  return quantised(std::move(spec), DType::e4m3, DType::e4m3, scaling);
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
      {spec.ranges.has_value(),
       spec.ranges ? fmt::format("ranges={:.3}x{}", axis_letters(spec.ranges->axes), spec.ranges->count) : ""},
      {spec.block_mask.has_value(), "block-mask=" + axis_letters(spec.block_mask ? spec.block_mask->axes : 0)},
      {spec.relative.has_value(), fmt::format("relative={}", spec.relative ? spec.relative->radius : 0)},
      {spec.alibi != 0, "alibi"},
      {spec.sinks, "sinks"},
      {spec.d_lse, "d_lse"},
      {spec.device_seed, "device-seed"},
      {spec.top_k.has_value(), fmt::format("top-k={}", spec.top_k ? spec.top_k->count : 0)},
      {spec.q_dtype() != spec.dtype, name_of(spec.q_dtype()) + "-q"},
      {spec.k_encoding() != spec.dtype, spec.k_encoding().name() + "-k"},
      {spec.v_encoding() != spec.dtype, spec.v_encoding().name() + "-v"},
      {spec.out_dtype() != spec.dtype, name_of(spec.out_dtype()) + "-out"},
      {!spec.sample.is_whole(), "sampled"},
  };
  for (const auto& [applies, word] : words) {
    if (applies) result += " " + word;
  }
  return result + scales_text(spec);
}

}  // namespace anyattn::testkit
