// These rules say where a key lies in a paged cache.
#pragma once

#include "rules/portable.h"

namespace anyattn::rules {

struct PageRow {
  int page;
  int row;
};

// Splits an index of 0 or more. For a sequence's key, `page` is a column of the page table; for a slot, it is the page.
ANYATTN_RULE PageRow page_row(int index, int page_size) { return {index / page_size, index % page_size}; }

// Gives the page that an entry of the page table stands for. Even a bad entry leads to one of the cache's.
ANYATTN_RULE int listed_page(int entry, int page_count) { return clamped(entry, 0, page_count - 1); }

// Makes an i64 slot from its two halves. One that does not fit comes out negative.
ANYATTN_RULE int narrowed_slot(int low, int high) { return high == 0 ? low : -1; }

// Appending skips any other slot.
ANYATTN_RULE bool is_in_cache(int slot, int slot_count) { return slot >= 0 && slot < slot_count; }

}  // namespace anyattn::rules
