// A patch says where a warp's fragment lies in the score matrix. The functions that change scores take any of these.
#pragma once

#include "cuda/tile/fragment.cuh"
#include "cuda/tile/iterator.cuh"
#include "cuda/tile/sequence.cuh"
#include "rules/dropout.h"

namespace anyattn::cuda {

// This is what the options need to know about one head of q in one sequence. Finding it waits for memory, so a kernel
// keeps it while it stays with that head.
struct Head {
  int index;
  int batch_index;
  int q_offset;
  float alibi_slope;
  rules::DropoutStream dropout;
};

ANYATTN_DEVICE float alibi_slope_of(const Params& params, int batch_index, int head) {
  return is_in_batch(params, batch_index) ? __ldg(&element<float>(params.alibi_slopes, batch_index, head)) : 0;
}

ANYATTN_DEVICE rules::DropoutStream dropout_stream_of(const Params& params, int batch_index, int head) {
  const uint64_t seed = params.device_seed != nullptr ? __ldg(params.device_seed) : params.seed;
  return rules::dropout_stream(static_cast<unsigned>(seed), static_cast<unsigned>(seed >> 32U), batch_index, head);
}

// A kernel passes false if it knows only the band and masks.
template <bool kHasOptions = true>
ANYATTN_DEVICE Head head_of(const Params& params, const Sequence& sequence, int index) {
  Head head{index, sequence.batch_index, sequence.band.offset, 0, {}};
  if (kHasOptions && params.alibi_slopes.data != nullptr)
    head.alibi_slope = alibi_slope_of(params, sequence.batch_index, index);
  if (kHasOptions && params.dropout_threshold != 0)
    head.dropout = dropout_stream_of(params, sequence.batch_index, index);
  return head;
}

struct QueryRow {
  int query;
  int head;
};

// kDown is the side that runs down the fragment's rows. The other runs across its columns.
template <class T, Side kDown>
struct Patch {
  using Element = T;
  static constexpr bool kQueriesDown = kDown == Side::queries;
  static constexpr bool kOneHead = true;

  const Params& params;
  const Sequence& sequence;
  Head head;
  int first_down;
  int first_across;
  VisibleTile tile;

  ANYATTN_DEVICE int head_index(int) const { return head.index; }
  ANYATTN_DEVICE int down(int r) const { return first_down + lane_row() + row_step(r); }
};

// These 16 rows are packed from heads that the options treat alike. first_down holds only if there is one head.
template <class T>
struct PackedPatch : Patch<T, Side::queries> {
  int queries[2];

  ANYATTN_DEVICE int down(int r) const { return queries[r]; }
};

// These 16 rows are packed from any heads.
template <class T>
struct PackedGqaPatch {
  using Element = T;
  static constexpr bool kQueriesDown = true;
  static constexpr bool kOneHead = false;

  const Params& params;
  const Sequence& sequence;
  const QueryRow (&rows)[2];
  int first_across;
  VisibleTile tile;

  ANYATTN_DEVICE int head_index(int r) const { return rows[r].head; }
  ANYATTN_DEVICE int down(int r) const { return rows[r].query; }
};

template <class Place>
ANYATTN_DEVICE int across(const Place& patch, int c) {
  return patch.first_across + lane_column() + column_step(c);
}

template <class Place>
ANYATTN_DEVICE int query_at(const Place& patch, int r, int c) {
  return Place::kQueriesDown ? patch.down(r) : across(patch, c);
}

template <class Place>
ANYATTN_DEVICE int key_at(const Place& patch, int r, int c) {
  return Place::kQueriesDown ? across(patch, c) : patch.down(r);
}

// This is how a lane reads its elements of a mask or a bias. Past the tensor's last row of the fragment it reads that
// one again, and the band then hides what it has read.
template <class Element, class Place>
struct ScoreOperand {
  const Strided& tensor;
  const Place& patch;

  ANYATTN_DEVICE int64_t down_stride() const { return Place::kQueriesDown ? tensor.row : tensor.column; }
  ANYATTN_DEVICE int64_t across_stride() const { return Place::kQueriesDown ? tensor.column : tensor.row; }

  // Counts the columns that exist, from the fragment's first.
  ANYATTN_DEVICE int columns() const {
    return (Place::kQueriesDown ? patch.params.kv_len : patch.params.q_len) - patch.first_across;
  }

  // Points at that column of the fragment in the lane's row r.
  ANYATTN_DEVICE const Element* at(int r, int column) const {
    const int last = (Place::kQueriesDown ? patch.params.q_len : patch.params.kv_len) - 1;
    int batch_index = patch.sequence.batch_index;
    if constexpr (Place::kOneHead) batch_index = patch.head.batch_index;
    return static_cast<const Element*>(tensor.data) + index_of(tensor, batch_index, patch.head_index(r)) +
           min(patch.down(r), last) * down_stride() + (patch.first_across + column) * across_stride();
  }

  // Calls visit(r, c, element, exists) for each of the lane's elements. Stepping from one to the next keeps the
  // compiler from holding a multiple of the stride for every column.
  template <class Tile, class Visit>
  ANYATTN_DEVICE void each(const Visit& visit) const {
    const int lane_columns = columns() - lane_column();
#pragma unroll
    for (int r = 0; r < Tile::kLaneRows; ++r) {
      const Element* element = at(r, lane_column());
#pragma unroll
      for (int c = 0; c < Tile::kLaneColumns; ++c) {
        visit(r, c, element, column_step(c) < lane_columns);
        element += (column_step(c + 1) - column_step(c)) * across_stride();
        asm("" : "+l"(element));
      }
    }
  }
};

}  // namespace anyattn::cuda
