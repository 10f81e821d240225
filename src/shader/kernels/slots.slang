// The kernels that append find here where a fresh row goes.
#pragma once

#include "rules/paging.h"
#include "shader/kernels/memory.slang"

INPUT(BIND_SOURCE, uint, fresh);
INPUT(BIND_SLOTS, int, slots);
OUTPUT(BIND_RESULT, Atomic<uint>, cache);

// The result is negative if the thread has nothing to store.
int slot_of(Index at) {
  if (is_past_the_box(at)) return -1;
  const uint listed = offset_of(params.views[BIND_SLOTS], at.batch, 0, at.row);
  int slot = slots[listed];
  if (params.views[BIND_SLOTS].columns == 2) slot = narrowed_slot(slot, slots[listed + 1]);
  return is_in_cache(slot, params.page_count * params.page_size) ? slot : -1;
}

uint cache_offset(int slot, int head, int column) {
  const PageRow place = page_row(slot, params.page_size);
  return offset_of(params.views[BIND_RESULT], place.page, head, place.row, column);
}
