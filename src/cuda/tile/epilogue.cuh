// Forward's epilogue normalises a warp's rows of O, and writes them with their lse.
#pragma once

#include "cuda/tile/softmax.cuh"
#include "cuda/tile/store.cuh"

namespace anyattn::cuda {

// Gives a row of forward's tile of `queries` from each packed head. Where those leave the last few rows spare, they
// count as past the sequence.
ANYATTN_DEVICE QueryRow packed_row(const Params& params, const WorkTile& work, const Divisor& queries, int row) {
  const Quotient place = divide(row, params.packed_heads);
  return {place.quotient < queries.value ? work.first + place.quotient : work.sequence.q_span,
          work.head + place.remainder};
}

// A bad sequence's sink is NaN, which then reaches its lse and out.
ANYATTN_DEVICE float sink_of(const Params& params, const Sequence& sequence, int head) {
  if (sequence.is_bad()) return __uint_as_float(kNanBits);
  const bool has_sink = params.sinks.data != nullptr && is_in_batch(params, sequence.batch_index);
  return has_sink ? element<float>(params.sinks, 0, head) : -kInfinity;
}

// This is rules::finish_softmax, for keys that have been merged with the sink, with dropout's scale, and with the
// special-function unit's reciprocal for its division, which would put a call into every kernel's epilogue.
ANYATTN_DEVICE rules::SoftmaxResult finish_softmax(const Params& params, const rules::SoftmaxMerge& merged) {
  const float sum = merged.state.sum;
  return {sum == 0 ? 0 : merged.a_factor * params.dropout_accum_scale * ptx::reciprocal(sum),
          merged.state.max + rules::log(sum)};
}

// This stands in for the online softmax where other warps have run it.
struct FinalStates {
  SoftmaxState of_row[2];

  ANYATTN_DEVICE SoftmaxState state(int r, bool used) const { return used ? of_row[r] : SoftmaxState{{-kInfinity, 0}}; }
};

// Writes O to `columns`, with lse if they begin at 0. The lane's row r is the QueryRow row_of(work, r), and has
// softmax.state(r). The sink counts in the first split.
template <class T, class Softmax, class Tile, class RowOf>
ANYATTN_DEVICE void finish_forward(const Softmax& softmax, Tile& o, const Params& params, const WorkTile work,
                                   rules::Range columns, const RowOf& row_of) {
  constexpr int kLaneRows = Tile::kLaneRows;
  const Sequence& sequence = work.sequence;
  QueryRow rows[kLaneRows];
  rules::SoftmaxMerge merged[kLaneRows];
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    rows[r] = row_of(work, r);
    merged[r] = {softmax.state(r, rows[r].query < sequence.band.rows), 1, 0};
  }
  if (__builtin_expect((params.sinks.data != nullptr && work.split == 0) || sequence.is_bad(), 0)) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r)
      merged[r] = rules::merge_softmax(merged[r].state, {sink_of(params, sequence, rows[r].head), 1});
  }

  // Lane r of a quad writes the lse of row r.
  float factors[kLaneRows];
  QueryRow row = rows[0];
  rules::SoftmaxState own = merged[0].state;
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    factors[r] = finish_softmax(params, merged[r]).factor;
    const auto pick = [&](auto of_row, auto so_far) { return lane_index() % 4 == r ? of_row : so_far; };
    row = {pick(rows[r].query, row.query), pick(rows[r].head, row.head)};
    own = {pick(merged[r].state.max, own.max), pick(merged[r].state.sum, own.sum)};
  }
  const bool is_part = params.has_splits & __any_sync(kWholeWarp, work.splits.value > 1);
  const auto part_of = [&](const Matrix& parts, QueryRow of) {
    return static_cast<float*>(parts.data) + of.head * parts.head +
           (work.first_part + of.query * int64_t{work.splits.value}) * parts.row;
  };
  const bool writes_row = columns.lo == 0 && lane_index() % 4 < kLaneRows && row.query < sequence.q_span;
  ptx::store_float(&element<float>(params.lse, sequence.batch_index, row.head, sequence.q_begin + row.query),
                   finish_softmax(params, {own}).lse, writes_row & !is_part & (params.lse.data != nullptr));

  o.scale_rows(factors);
  with_result_type<T>(params.f32_results || is_part, [&]<class Element>(Element) {
    if (kIsF32<Element> && is_part && writes_row)
      *reinterpret_cast<float2*>(part_of(params.partial_states, row)) = {own.max, own.sum};
    store_each_row(o, [&](int r) {
      Rows<Element> to =
          query_rows<Element>(params.out, sequence, rows[r].head, columns.hi).from(rows[r].query, columns.lo);
      if constexpr (kIsF32<Element>) {
        if (is_part) to.data = part_of(params.partial_out, rows[r]) + columns.lo;
      }
      return to;
    });
  });
}

}  // namespace anyattn::cuda
