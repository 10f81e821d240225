// These rules say which lengths, varlen offsets, page numbers and key indices are bad. The host refuses them where it
// can read them. A GPU cannot refuse, so its kernels stay inside the tensors and give NaN: to the whole call for bad
// offsets, which may make sequences overlap, and otherwise to one sequence.
#pragma once

#include "rules/portable.h"
#include "rules/visibility.h"

namespace anyattn::rules {

ANYATTN_RULE bool is_bad_length(int length, int capacity) { return length < 0 || length > capacity; }

// The offset before the first counts as 0.
ANYATTN_RULE bool is_bad_offset(int previous, int offset, int total) { return offset < previous || offset > total; }

// Sums offsets without overflowing. A sum that passes `total` stays at total + 1.
ANYATTN_RULE int add_to_offset_sum(int sum, int offset, int total) {
  return offset < 0 || offset > total - sum ? total + 1 : sum + offset;
}

// Offsets may start above 0. Those that also sum to the rows are lengths, given by mistake.
ANYATTN_RULE bool offsets_are_lengths(int first, int sum, int total) { return first > 0 && sum == total; }

ANYATTN_RULE bool is_bad_page(int page, int page_count) { return page < 0 || page >= page_count; }

// A negative index is good, and lists no key. So is one of the sequence's keys that the band hides.
ANYATTN_RULE bool is_bad_key_index(int index, int kv_length) { return index >= kv_length; }

// Gives the columns of a sequence's page table that must be good. The others may hold anything.
ANYATTN_RULE Range pages_in_use(Band band, int page_size) {
  const Range keys = {first_key_in_use(band), band.keys};
  return tiles_touching(keys, page_size);
}

}  // namespace anyattn::rules
