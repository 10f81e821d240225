// These functions decide how many splits a sequence's keys get.
#pragma once

#include "cuda/decode/arguments.hpp"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda::decode {

ANYATTN_DEVICE int64_t packed_gqa_rows(const Params& params, const Sequence& sequence) {
  return int64_t{sequence.q_span} * params.group_size.value;
}

ANYATTN_DEVICE int keys_to_split(const Params& params, const SplitKv& split_kv, const Sequence& sequence) {
  const rules::Range keys = rules::keys_of_any_row(sequence.band, {0, sequence.band.rows});
  return packed_gqa_rows(params, sequence) > split_kv.planned_rows ? 0 : max(keys.hi - keys.lo, 0);
}

// Where there is no table, all sequences are alike.
ANYATTN_DEVICE int even_split_count(const Params& params, const SplitKv& split_kv, const Sequence& sequence) {
  const int keys = keys_to_split(params, split_kv, sequence);
  return min(split_kv.splits_for(keys, int64_t{keys} * params.batch), split_kv.items / params.batch);
}

}  // namespace anyattn::cuda::decode
