#include "cpu/append.hpp"

#include "cpu/call.hpp"
#include "cpu/float_mode.hpp"
#include "rules/paging.h"

namespace anyattn::cpu {
namespace {

int slot_at(const Tensor& slots, int64_t entry, int64_t row) {
  if (slots.dtype == DType::i32) return *slots.at<int32_t>(entry, 0, row);
  const uint64_t slot = *slots.at<int64_t>(entry, 0, row);
  return rules::narrowed_slot(static_cast<int>(slot), static_cast<int>(slot >> 32U));
}

}  // namespace

void append_rows(const core::Append& append) {
  const FloatMode mode;
  const Tensor slots(append.slots);
  for (const core::AppendPart& part : append.parts) {
    const Tensor fresh(part.fresh);
    const Tensor cache(part.cache);
    const core::Axes& extent = part.fresh.layout.extent;
    for (int64_t index = 0; index < extent.batch * extent.row; ++index) {
      const int64_t entry = index / extent.row;
      const int64_t row = index % extent.row;
      const int slot = slot_at(slots, entry, row);
      if (!rules::is_in_cache(slot, append.slot_count)) continue;
      const rules::PageRow place = rules::page_row(slot, append.page_size);
      for (int64_t head = 0; head < extent.head; ++head) {
        copy_elements(fresh.rows(entry, head, row, 1), cache.rows(place.page, head, place.row, 1));
      }
    }
  }
}

}  // namespace anyattn::cpu
