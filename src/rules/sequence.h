// These rules say how a call's lengths and offsets make one sequence's band. Each back end loads them in its own way,
// and decides here.
#pragma once

#include "rules/indices.h"
#include "rules/portable.h"
#include "rules/visibility.h"

namespace anyattn::rules {

// Gives the rows of a varlen sequence from its two offsets. Whatever they hold, the result lies within `total`.
ANYATTN_RULE Range varlen_rows(int begin, int end, int total) {
  const int lo = clamped(begin, 0, total);
  return {lo, clamped(end, lo, total)};
}

// This is what a call says of one sequence, whether it is good or not. The sequence owns `rows` of q and `keys` of k
// and v, and uses the first q_length of those rows, and the keys from kv_start up to kv_length.
struct SequenceArguments {
  Range rows;
  Range keys;
  int q_length;
  int kv_length;
  int kv_start;
  bool has_q_offset;
  int q_offset;
};

// A back end starts from these, and then sets the members for which the call has an operand.
ANYATTN_RULE SequenceArguments default_arguments(Range rows, Range keys, bool has_q_offset, int q_offset) {
  return {rows, keys, rows.hi - rows.lo, keys.hi - keys.lo, 0, has_q_offset, q_offset};
}

ANYATTN_RULE bool has_bad_length(SequenceArguments given) {
  return is_bad_length(given.q_length, given.rows.hi - given.rows.lo) ||
         is_bad_length(given.kv_length, given.keys.hi - given.keys.lo) ||
         is_bad_length(given.kv_start, given.kv_length);
}

// A bad sequence uses no rows and no keys. By default the last query stands at the last key.
ANYATTN_RULE Band band_of(SequenceArguments given, bool is_bad, int window_left, int window_right) {
  const int rows = is_bad ? 0 : given.q_length;
  const Range keys = {is_bad ? 0 : given.kv_start, is_bad ? 0 : given.kv_length};
  return make_band(rows, keys, given.has_q_offset ? given.q_offset : keys.hi - rows, window_left, window_right);
}

}  // namespace anyattn::rules
