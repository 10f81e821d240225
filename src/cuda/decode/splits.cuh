// Which block takes which keys.
#pragma once

#include "cuda/decode/arguments.hpp"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda::decode {

ANYATTN_DEVICE int64_t folded_rows(const Params& params, const Sequence& sequence) {
  return int64_t{sequence.q_span} * params.group_size.value;
}

ANYATTN_DEVICE int keys_to_split(const Params& params, const Sharing& sharing, const Sequence& sequence) {
  const rules::Range keys = rules::keys_of_any_row(sequence.band, {0, sequence.band.rows});
  return folded_rows(params, sequence) > sharing.planned_rows ? 0 : max(keys.hi - keys.lo, 0);
}

// Where there is no table, all entries are alike.
ANYATTN_DEVICE int even_split_count(const Params& params, const Sharing& sharing, const Sequence& sequence) {
  const int keys = keys_to_split(params, sharing, sequence);
  return min(sharing.splits_for(keys, int64_t{keys} * params.batch), sharing.items / params.batch);
}

}  // namespace anyattn::cuda::decode
