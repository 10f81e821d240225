// This copies new rows of k and v into a cache, for anyattn_append_kv.
#include "cpu/backend.hpp"
#include "cpu/call.hpp"
#include "cpu/float_mode.hpp"
#include "rules/paging.h"

namespace anyattn::cpu {

void append_rows(const core::Append& append) {
  const FloatMode mode;
  for (const core::AppendPart& part : append.parts) {
    const Tensor fresh(part.fresh);
    const Tensor cache(part.cache);
    const core::Axes& extent = part.fresh.layout.extent;
    for (int64_t index = 0; index < extent.batch * extent.row; ++index) {
      const int64_t batch_index = index / extent.row;
      const int64_t row = index % extent.row;
      const int64_t given = append.slot_at(batch_index, row);
      const int slot = rules::narrowed_slot(static_cast<int>(given), static_cast<int>(given >> 32U));
      if (!rules::is_in_cache(slot, append.slot_count)) continue;
      const rules::PageRow place = rules::page_row(slot, append.page_size);
      for (int64_t head = 0; head < extent.head; ++head) {
        copy_elements(fresh.rows(batch_index, head, row, 1), cache.rows(place.page, head, place.row, 1));
      }
    }
  }
}

}  // namespace anyattn::cpu
