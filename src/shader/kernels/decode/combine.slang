// out and lse, from the splits' parts in a fixed order. The grid is entries, heads, rows and quads of columns, and
// split_lanes threads share an item.
#include "shader/kernels/decode/splits.slang"

INPUT(BIND_SOURCE, float4, parts);
OUTPUT(BIND_LSE, uint, lse);
OUTPUT(BIND_RESULT, uint, result);

static const int kAtOnce = 4;

struct Part {
  float maximum;
  float sum;
  float4 columns;

  [mutating] void add(Part other) {
    const float raised = max(maximum, other.maximum);
    const float own_share = exp(maximum - raised);
    const float other_share = exp(other.maximum - raised);
    this = {raised, sum * own_share + other.sum * other_share, columns * own_share + other.columns * other_share};
  }
};

groupshared Part shared_parts[THREADS];

Part lane_part(Tile tile, Index place, int lane) {
  const int count = tile.first < tile.sequence.band.rows ? Splits(tile.sequence.band).count() : 0;
  const int lanes = params.decode.split_lanes;
  Part total = {kLowest, 0, float4(0)};
  [loop] for (int first = lane; first < count; first += kAtOnce * lanes) {
    Part loaded[kAtOnce];
    [ForceUnroll] for (int i = 0; i < kAtOnce; ++i) {
      const uint part = part_offset(params.views[BIND_SOURCE], tile.sequence, place.head, tile.first, lesser(first + i * lanes, count - 1));
      loaded[i] = {parts[part].x, parts[part].y, parts[part + 1 + place.column]};
    }
    [ForceUnroll] for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * lanes < count) total.add(loaded[i]);
    }
  }
  return total;
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  const int items = THREADS / params.decode.split_lanes;
  const Index place = place_of(group * items + thread % items);
  Tile tile = {};
  if (!is_past_the_box(place)) tile = row_tile_at(place, 1);
  Part total = lane_part(tile, place, thread / items);
  [loop] for (int distance = THREADS / 2; distance >= items; distance /= 2) {
    if (thread >= distance && thread < 2 * distance) shared_parts[thread] = total;
    synchronize();
    if (thread < distance) total.add(shared_parts[thread + distance]);
  }
  if (thread >= items || tile.first >= length_of(tile.sequence.rows)) return;

  const RowEnd end = row_end(total.maximum, total.sum, place.head);
  const View view = params.views[BIND_RESULT];
  const uint offset = row_offset(view, tile.sequence, place.head, tile.first) + kQuad * place.column;
  if (tile.sequence.is_bad) {
    store_nan_quad(result, view.format, offset);
  } else {
    store_quad(result, view.format, offset, select(bool4(end.factor == 0), float4(0), total.columns * end.factor));
  }
  if (place.column == 0 && is_present(params.views[BIND_LSE])) {
    lse[row_offset(params.views[BIND_LSE], tile.sequence, place.head, tile.first)] = tile.sequence.is_bad ? kNanBits : asuint(end.lse);
  }
}
