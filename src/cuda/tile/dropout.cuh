// These functions apply dropout to a fragment.
#pragma once

#include "cuda/instance.hpp"
#include "cuda/tile/patch.cuh"

namespace anyattn::cuda {

// Calls visit(r, c, kept) for each element. Eight lanes have the same columns, so within one head each column is hashed
// by one lane only.
template <class Tile, class Place, class Visit>
ANYATTN_DEVICE void each_with_dropout(const Place& patch, const Visit& visit) {
  const unsigned threshold = patch.params.dropout_threshold;
  const auto hash = [](rules::DropoutStream stream, bool of_query, int index) {
    return of_query ? rules::dropout_row_hash(stream, index) : rules::dropout_key_hash(stream, index);
  };
  rules::DropoutStream streams[Tile::kLaneRows];
  unsigned row_hashes[Tile::kLaneRows];
#pragma unroll
  for (int r = 0; r < Tile::kLaneRows; ++r) {
    if constexpr (Place::kOneHead) {
      streams[r] = patch.head.dropout;
    } else {
      streams[r] = dropout_stream_of(patch.params, patch.sequence.batch_index, patch.head_index(r));
    }
    row_hashes[r] = hash(streams[r], Place::kQueriesDown, patch.down(r));
  }
#pragma unroll
  for (int c = 0; c < Tile::kLaneColumns; ++c) {
    unsigned column_hash = 0;
    if constexpr (Place::kOneHead) {
      const unsigned own = hash(streams[0], !Place::kQueriesDown, patch.first_across + c / 8 * 32 + lane_index());
      column_hash = __shfl_sync(kWholeWarp, own, lane_column() + column_step(c % 8));
    }
#pragma unroll
    for (int r = 0; r < Tile::kLaneRows; ++r) {
      if constexpr (!Place::kOneHead) column_hash = hash(streams[r], !Place::kQueriesDown, across(patch, c));
      visit(r, c, rules::dropout_keeps(row_hashes[r], column_hash, threshold));
    }
  }
}

template <class Place>
ANYATTN_DEVICE float after_dropout(float p, bool kept, const Place& patch) {
  if (!kept) return 0;
  return kIsF16<typename Place::Element> ? p * patch.params.dropout_p_scale : p;
}

template <Variant kVariant, class Place, class Tile>
ANYATTN_DEVICE void apply_dropout(Tile& p, const Place& patch) {
  if constexpr (kVariant >= Variant::dropout) {
    if (kVariant > Variant::dropout && patch.params.dropout_threshold == 0) return;
    each_with_dropout<Tile>(patch, [&](int r, int c, bool kept) { p(r, c) = after_dropout(p(r, c), kept, patch); });
  }
}

}  // namespace anyattn::cuda
