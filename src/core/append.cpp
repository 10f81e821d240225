#include "core/append.hpp"

#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "core/format_check.hpp"
#include "core/tensor_check.hpp"
#include "rules/visibility.h"

namespace anyattn::core {
namespace {

AxisOrder slot_order(bool is_varlen) {
  static constexpr std::array kSlotAxes = {&Axes::batch, &Axes::row};
  if (is_varlen) return {std::span(kSlotAxes).subspan(1), "total length"};
  return {kSlotAxes, "batch, length"};
}

TensorLayout checked_layout(const NamedTensor& given, const AxisOrder& order) {
  if (given.present()) require_well_formed(given);
  return logical_layout(given, order);
}

}  // namespace

Append Append::described(const anyattn_append_operands& operands) {
  const NamedTensor k_cache{"k_cache", operands.k_cache};
  const NamedTensor v_cache{"v_cache", operands.v_cache};
  const NamedTensor k{"k", operands.k};
  const NamedTensor v{"v", operands.v};
  const NamedTensor slots{"slots", operands.slots};
  const bool is_varlen = k.tensor.rank == 3;
  const AxisOrder cache_order = matrix_order(operands.layout, false);
  const AxisOrder fresh_order = matrix_order(operands.layout, is_varlen);
  const TensorLayout pages = checked_layout(k_cache, cache_order);
  const Axes rows = checked_layout(k, fresh_order).extent;
  const int64_t slot_count = pages.extent.batch * pages.extent.row;
  if (slot_count >= rules::kPositionLimit) refuse("k_cache has {} slots, but the limit is 2^30 - 1", slot_count);

  const auto part = [&](const NamedTensor& cache, const NamedTensor& fresh, const char* source, int32_t named,
                        double number, const NamedTensor& scales) {
    const TensorLayout stored = checked_layout(cache, cache_order);
    const auto [format, dim] = checked_format(cache, fresh.name, named);
    const Axes cache_extent{pages.extent.batch, pages.extent.head, pages.extent.row, stored.extent.column};
    const Axes fresh_extent{rows.batch, pages.extent.head, rows.row, dim};
    const DType own = stored.dtype == DType::u8 ? DType::f32 : stored.dtype;
    const auto if_quantised = [&](DType dtype) { return is_float(stored.dtype) ? own : dtype; };
    AppendPart result{bound_tensor(cache, cache_order, cache_extent, "k_cache", {stored.dtype}),
                      bound_tensor(fresh, fresh_order, fresh_extent, source,
                                   {own, DType::f32, if_quantised(DType::f16), if_quantised(DType::bf16)}),
                      format,
                      static_cast<float>(checked_scale(cache, fresh.name, number, scales)),
                      {}};
    if (fresh.dtype() == DType::e4m3 && (number != 0 || scales.present()))
      refuse("{0}_scale is given, but {0} is e4m3 already, and is stored as it is", fresh.name);
    if (is_varlen && scales.present() && scales.tensor.rank > 1)
      refuse("{} has a batch axis, but the rows of a varlen {} have no batch index", scales.name, fresh.name);
    if (scales.present()) result.scales = {layout_of_scales(scales, rows.batch, pages.extent.head), scales.buffer()};
    require_distinct_elements(cache);
    return result;
  };
  Append append;
  append.parts.push_back(
      part(k_cache, k, "k_cache", operands.k_format, operands.k_scale, {"k_scales", operands.k_scales}));
  const NamedTensor v_scales{"v_scales", operands.v_scales};
  if (v_cache.present() || v.present()) {
    append.parts.push_back(part(v_cache, v, "k and v_cache", operands.v_format, operands.v_scale, v_scales));
  } else if (v_scales.present() || operands.v_scale != 0 || operands.v_format != 0) {
    refuse("{} is given, but v_cache is missing", operands.v_format != 0 ? "v_format" : "v_scale");
  }
  append.slots = bound_tensor(slots, slot_order(is_varlen), rows, "k", {DType::i32, DType::i64});
  append.slot_count = static_cast<int>(slot_count);
  append.page_size = slot_count == 0 ? 1 : static_cast<int>(pages.extent.row);
  return append;
}

Append Append::validated(const anyattn_append_operands& operands) {
  Append append = described(operands);
  constexpr size_t kCaches = 2;
  const std::array<NamedTensor, 7> all{{{"v_cache", operands.v_cache},
                                        {"k_cache", operands.k_cache},
                                        {"k", operands.k},
                                        {"v", operands.v},
                                        {"slots", operands.slots},
                                        {"k_scales", operands.k_scales},
                                        {"v_scales", operands.v_scales}}};
  for (size_t index = 0; index < all.size(); ++index) {
    if (!all[index].present()) continue;
    require_address(all[index]);
    require_block_address(all[index]);
    for (size_t cache = 0; cache < std::min(index, kCaches); ++cache) {
      if (all[cache].present()) require_separate(all[cache], all[index]);
    }
  }
  return append;
}

int64_t Append::slot_at(int64_t batch_index, int64_t row) const {
  const auto& [layout, buffer] = slots;
  const int64_t index = batch_index * layout.stride.batch + row * layout.stride.row;
  return layout.dtype == DType::i32 ? buffer.pointer<int32_t>()[index] : buffer.pointer<int64_t>()[index];
}

void Append::require_good_slots() const {
  for (int64_t batch_index = 0; batch_index < slots.layout.extent.batch; ++batch_index) {
    for (int64_t row = 0; row < slots.layout.extent.row; ++row) {
      const int64_t slot = slot_at(batch_index, row);
      if (slot >= slot_count) refuse("slots holds {}, but k_cache has only {} slots", slot, slot_count);
    }
  }
}

}  // namespace anyattn::core
