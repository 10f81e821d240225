#include "testkit/harness/buffer_layout.hpp"

#include <fmt/format.h>

#include <utility>

#include "testkit/sparse_masks.hpp"

namespace anyattn::testkit {
namespace {

// Returns the axes of an operand, without the leading ones along which it broadcasts.
AxisOrder trailing_axes(AxisSet axes) {
  AxisOrder order{0, 1, 2, 3};
  while (!order.empty() && !has_axis(axes, order.front())) order.erase(order.begin());
  return order;
}

AxisOrder head_order(AxisSet axes) { return has_axis(axes, 0) ? AxisOrder{0, 1} : AxisOrder{1}; }

}  // namespace

BufferLayout::BufferLayout(const Case& spec) : spec_(spec) {
  if (spec.append) {
    add_append(*spec.append);
    return;
  }
  if (spec.merge_parts > 0) {
    add_parts();
  } else {
    add_attention();
  }
  add(per_query("out", spec.out_dtype(), spec.sizes.value_dim), &forward_outputs_);
  if (spec.lse) add(like_lse("lse"), &forward_outputs_);
  if (spec.has_backward()) add_gradients();
}

Operand BufferLayout::per_query(std::string name, DType dtype, int64_t columns) const {
  return {std::move(name), dtype, spec_.query_extents(columns),
          matrix_order(spec_.options.layout, !spec_.lengths.cu_seqlens_q.empty())};
}

Operand BufferLayout::per_key(std::string name, const Encoding& encoding, int64_t columns) const {
  return {std::move(name), encoding, spec_.cache_extents(columns),
          matrix_order(spec_.options.layout, !spec_.lengths.cu_seqlens_k.empty())};
}

Operand BufferLayout::like_lse(std::string name) const {
  return {std::move(name), DType::f32, spec_.query_extents(1), lse_order(!spec_.lengths.cu_seqlens_q.empty())};
}

void BufferLayout::add(Operand operand, std::vector<std::string>* outputs) {
  const std::string name = operand.name;
  const Storage& storage = spec_.storage_for(name);
  if (storage.alias.empty()) {
    bytes_ = placements_.try_emplace(name, std::move(operand), storage, bytes_).first->second.end();
  } else {
    placements_.emplace(name, placements_.at(storage.alias).aliased_as(std::move(operand)));
  }
  if (outputs != nullptr) outputs->push_back(name);
}

void BufferLayout::add_attention() {
  add(per_query("q", spec_.q_dtype(), spec_.sizes.head_dim));
  add(per_key("k", spec_.k_encoding(), spec_.sizes.head_dim));
  add(per_key("v", spec_.v_encoding(), spec_.sizes.value_dim));
  add_integers();
  add_score_operands();
  add_scale_operands();
}

void BufferLayout::add_integers() {
  for (const auto& [name, values] : kIntegerOperands) {
    const int64_t count = std::ssize(spec_.lengths.*values);
    if (count > 0) add({name, DType::i32, {count, 1, 1, 1}, {0}});
  }
  if (spec_.paging) add({"page_table", DType::i32, spec_.table_extents(), {0, 2}});
  if (spec_.device_seed) add({"seed", DType::i64, {1, 1, 1, 1}, {0}});
  if (spec_.top_k) {
    Index extents = spec_.query_extents(spec_.top_k->count);
    extents[1] = spec_.top_k->per_head ? spec_.sizes.kv_heads : 1;
    add({"key_indices", DType::i32, extents,
         spec_.lengths.cu_seqlens_q.empty() ? AxisOrder{0, 1, 2, 3} : AxisOrder{1, 2, 3}});
  }
}

void BufferLayout::add_score_operands() {
  if (const auto& mask = spec_.mask) {
    add({"mask", DType::boolean, spec_.pair_extents(mask->expanded ? kAllAxes : mask->axes), trailing_axes(kAllAxes)});
  }
  if (const auto& bias = spec_.bias) {
    add({"bias", spec_.bias_dtype(), spec_.pair_extents(bias->axes), trailing_axes(bias->axes)});
  }
  if (const auto& ranges = spec_.ranges) {
    const AxisSet axes = spec_.lengths.cu_seqlens_q.empty() ? ranges->axes : ranges->axes & ~kBatch;
    add({"key_ranges", DType::i32, spec_.range_extents(*ranges), trailing_axes(axes | kColumns)});
  }
  if (const auto& blocks = spec_.block_mask) {
    add({"block_mask", DType::i32, spec_.block_extents(*blocks), trailing_axes(blocks->axes)});
    if (blocks->patterns > 0) add({"block_patterns", DType::i32, pattern_extents(*blocks), {0, 2, 3}});
  }
  if (spec_.relative) add({"relative_bias", DType::f32, spec_.relative_extents(*spec_.relative), {1, 3}});
  if (spec_.alibi != 0) add({"alibi_slopes", DType::f32, spec_.pair_extents(spec_.alibi), head_order(spec_.alibi)});
  if (spec_.sinks) add({"sinks", DType::f32, spec_.pair_extents(kHeads), {1}});
}

void BufferLayout::add_scale_operands() {
  for (const ScaledOperand& operand : kScaledOperands) {
    const AxisSet axes = spec_.scale_axes(operand);
    if (axes != 0) add({operand.scales_name, DType::f32, spec_.scale_extents(axes), head_order(axes)});
  }
}

void BufferLayout::add_gradients() {
  const auto like = [&](const char* model, const char* name) {
    Operand operand = placements_.at(model).operand();
    operand.name = name;
    return operand;
  };
  add(like("out", "d_out"));
  if (spec_.d_lse) add(like("lse", "d_lse"));
  add(like("q", "dq"), &backward_outputs_);
  add(like("k", "dk"), &backward_outputs_);
  add(like("v", "dv"), &backward_outputs_);
  if (spec_.bias && spec_.bias->gradient != BiasGradient::none) {
    Operand dbias = like("bias", "dbias");
    if (spec_.bias->gradient == BiasGradient::f32) dbias.encoding = DType::f32;
    add(dbias, &backward_outputs_);
  }
  if (spec_.sinks && spec_.dsinks) add(like("sinks", "dsinks"), &backward_outputs_);
  if (spec_.relative && spec_.relative->gradient) add(like("relative_bias", "d_relative_bias"), &backward_outputs_);
}

std::string BufferLayout::part_name(const char* result, int part) { return fmt::format("{}s[{}]", result, part); }

void BufferLayout::add_parts() {
  for (int part = 0; part < spec_.merge_parts; ++part) {
    add(per_query(part_name("out", part), spec_.q_dtype(), spec_.sizes.value_dim));
    add(like_lse(part_name("lse", part)));
  }
}

void BufferLayout::add_append(const Appending& append) {
  const auto add_pair = [&](const std::string& name, const Encoding& encoding, int64_t columns) {
    Operand fresh = per_query(name, spec_.q_dtype(), columns);
    fresh.extents[1] = spec_.sizes.kv_heads;
    add(fresh);
    add(per_key(name + "_cache", encoding, columns), &forward_outputs_);
  };
  add_pair("k", spec_.k_encoding(), spec_.sizes.head_dim);
  if (append.values) add_pair("v", spec_.v_encoding(), spec_.sizes.value_dim);
  add_scale_operands();
  const Index rows = spec_.query_extents(1);
  const AxisOrder order = spec_.lengths.cu_seqlens_q.empty() ? AxisOrder{0, 2} : AxisOrder{2};
  add({"slots", append.slots, {rows[0], 1, rows[2], 1}, order});
}

View BufferLayout::view(const std::string& name, void* buffer) const {
  return placements_.contains(name) ? placements_.at(name).view(buffer) : View();
}

Operands BufferLayout::operands(void* buffer) const {
  Operands operands;
  for (const detail::OperandTraits& traits : detail::kOperands) {
    operands.*detail::view_of(traits.operand) = view(std::string(traits.name), buffer);
  }
  return operands;
}

}  // namespace anyattn::testkit
