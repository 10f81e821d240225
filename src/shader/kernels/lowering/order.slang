// This kernel writes Masks::order, which starts a head's longest tiles first: a long one that began last would end
// alone. The grid's axes are the tile mask's batch and heads, and each tile has a thread.
#define WRITES_TABLE
#include "shader/kernels/sequence.slang"

groupshared int costs[THREADS];

// Sequences that share a tile mask go by the first one's band.
Range columns_in_band(Index place, int tile) {
  const Band band = sequence_of(place.batch).band;
  const Range rows = {tile * params.ordered_rows, (tile + 1) * params.ordered_rows};
  if (params.outputs != 0) return tiles_touched_by(rows_of_any_key(band, rows), band.rows, params.masks.log2_tile_rows);
  return tiles_touched_by(keys_of_any_row(band, rows), band.keys, params.masks.log2_tile_keys);
}

// A partial tile counts half as much again as a full one.
int cost_of(Index place, int tile) {
  const bool is_of_keys = params.outputs != 0;
  View view = params.masks.by_rows;
  if (is_of_keys) view = params.masks.by_keys;
  const int length = is_of_keys ? params.attention.kv_len : params.attention.q_len;
  const int2 ends = {tile * params.ordered_rows, lesser((tile + 1) * params.ordered_rows, length) - 1};
  const uint2 lines = offset_of(view, place.batch, place.head, 0) +
                      (uint2(ends) >> (is_of_keys ? params.masks.log2_tile_keys : kLog2MaskBlock)) * view.stride.row;
  const Range columns = columns_in_band(place, tile);
  int cost = 0;
  [loop] for (int first = columns.lo & -32; first < columns.hi; first += 32) {
    const uint2 at = lines + first / 32 * 2;
    const uint visible = (table_word(0, at.x) | table_word(0, at.y)) & bits_of_range(columns, first);
    cost += 3 * countbits(visible) - countbits(visible & table_word(1, at.x) & table_word(1, at.y));
  }
  return cost;
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  const Index place = place_of(group);
  const View order = params.masks.order;
  const int cost = cost_of(place, lesser(thread, order.columns - 1));
  costs[thread] = cost;
  synchronize();
  if (thread >= order.columns) return;
  uint rank = 0;
  for (uint other = 0; other < order.columns; ++other) rank += uint(costs[other] + int(other < thread) > cost);
  set_table_word(0, offset_of(order, place.batch, place.head, 0, rank), thread);
}
