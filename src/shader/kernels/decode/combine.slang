// This is the second half of split-KV decoding: it merges the splits' partial results into out and lse, in a fixed
// order. The grid's axes are the batch, the heads, the queries and the vec4s of a row. combine_lanes threads work on
// each item.
#include "shader/kernels/splits.slang"

INPUT(BIND_SOURCE, float4, partials);
OUTPUT(BIND_LSE, uint, lse);
OUTPUT(BIND_RESULT, uint, result);

static const int kAtOnce = 4;

struct Partial {
  SoftmaxState state;
  float4 o;

  [mutating] void add(Partial next) {
    const SoftmaxMerge merged = merge_softmax(state, next.state);
    this = {merged.state, o * merged.a_factor + next.o * merged.b_factor};
  }
};

groupshared Partial shared_partials[THREADS];

Partial lane_partial(Tile tile, Index place, int lane) {
  const int count = tile.first < tile.sequence.band.rows ? SplitKv(tile.sequence.band).count() : 0;
  const int lanes = params.decode.combine_lanes;
  Partial total = {{kLowest, 0}, float4(0)};
  [loop] for (int first = lane; first < count; first += kAtOnce * lanes) {
    Partial loaded[kAtOnce];
    [ForceUnroll] for (int i = 0; i < kAtOnce; ++i) {
      const uint partial = partial_offset(params.views[BIND_SOURCE], tile.sequence, place.head, tile.first,
                                          lesser(first + i * lanes, count - 1));
      loaded[i] = {{partials[partial].x, partials[partial].y}, partials[partial + 1 + place.column]};
    }
    [ForceUnroll] for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * lanes < count) total.add(loaded[i]);
    }
  }
  return total;
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  const int items = THREADS / params.decode.combine_lanes;
  const Index place = place_of(group * items + thread % items);
  Tile tile = {};
  if (!is_past_the_box(place)) {
    if (mixed_batch != 0) {
      tile = short_tile_at(place.batch, place.row);
    } else {
      tile = row_tile_at(place, 1);
    }
  }
  Partial total = lane_partial(tile, place, thread / items);
  [loop] for (int distance = THREADS / 2; distance >= items; distance /= 2) {
    if (thread >= distance && thread < 2 * distance) shared_partials[thread] = total;
    synchronize();
    if (thread < distance) total.add(shared_partials[thread + distance]);
  }
  if (thread >= items || tile.first >= length_of(tile.sequence.rows)) return;

  const SoftmaxResult end = finish_row(total.state, place.head);
  float factor = end.factor;
  if (value_format == kE4m3) factor *= v_scale_of(tile.sequence, place.head);
  bool is_bad = tile.sequence.is_bad;
  if (lists_keys != 0) {
    is_bad = or(is_bad, table_word(params.attention.table.bad_lists, tile.sequence.batch_index) != 0);
  }
  const View view = params.views[BIND_RESULT];
  const uint offset = row_offset(view, tile.sequence, place.head, tile.first) + kVec4 * place.column;
  if (is_bad) {
    store_nan_vec4(result, view.format, offset);
  } else {
    store_vec4(result, view.format, offset, select(bool4(end.factor == 0), float4(0), total.o * factor));
  }
  if (place.column == 0 && is_present(params.views[BIND_LSE])) {
    lse[row_offset(params.views[BIND_LSE], tile.sequence, place.head, tile.first)] =
        is_bad ? kNanBits : asuint(end.lse);
  }
}
