// This copies new rows of k and v into a cache, for anyattn_append_kv.
#include "cpu/backend.hpp"
#include "cpu/call.hpp"
#include "cpu/float_mode.hpp"
#include "rules/paging.h"

namespace anyattn::cpu {
namespace {

int slot_at(const Tensor& slots, int64_t batch_index, int64_t row) {
  switch (slots.dtype) {
    case DType::i32: return *slots.at<int32_t>(batch_index, 0, row);
    case DType::i64: {
      const uint64_t slot = *slots.at<int64_t>(batch_index, 0, row);
      return rules::narrowed_slot(static_cast<int>(slot), static_cast<int>(slot >> 32U));
    }
    case DType::none:
    case DType::f32:
    case DType::f16:
    case DType::bf16:
    case DType::boolean: break;
  }
  unvalidated_dtype();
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
      const int64_t batch_index = index / extent.row;
      const int64_t row = index % extent.row;
      const int slot = slot_at(slots, batch_index, row);
      if (!rules::is_in_cache(slot, append.slot_count)) continue;
      const rules::PageRow place = rules::page_row(slot, append.page_size);
      for (int64_t head = 0; head < extent.head; ++head) {
        copy_elements(fresh.rows(batch_index, head, row, 1), cache.rows(place.page, head, place.row, 1));
      }
    }
  }
}

}  // namespace anyattn::cpu
