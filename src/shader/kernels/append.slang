// This kernel puts fresh rows in the slots of a cache, with one thread for each fresh element.
#include "rules/paging.h"
#include "shader/kernels/memory.slang"

INPUT(BIND_SOURCE, uint, fresh);
INPUT(BIND_SLOTS, int, slots);
OUTPUT(BIND_RESULT, Atomic<uint>, cache);

[numthreads(THREADS, 1, 1)]
void main(uint thread: SV_DispatchThreadID) {
  const Index at = place_of(thread);
  if (is_past_the_box(at)) return;
  const uint listed = offset_of(params.views[BIND_SLOTS], at.batch, 0, at.row);
  int slot = slots[listed];
  if (params.views[BIND_SLOTS].columns == 2) slot = narrowed_slot(slot, slots[listed + 1]);
  if (!is_in_cache(slot, params.page_count * params.page_size)) return;

  const PageRow place = page_row(slot, params.page_size);
  const View from = params.views[BIND_SOURCE];
  const View to = params.views[BIND_RESULT];
  const uint bits = load_bits(fresh, from.format, offset_of(from, at.batch, at.head, at.row, at.column));
  store_bits(cache, to.format, offset_of(to, place.page, at.head, place.row, at.column),
             converted(bits, from.format, to.format));
}
