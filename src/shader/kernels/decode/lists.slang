// This kernel checks key_indices, and marks in the table each sequence that lists a key which it lacks. The grid's axes
// are the batch, the heads of key_indices and the queries.
#define WRITES_TABLE
#include "shader/kernels/sequence.slang"

INPUT(BIND_KEY_INDICES, int, key_indices);

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  const Index place = place_of(group);
  const Tile tile = row_tile_at(place, 1);
  if (tile.first >= tile.sequence.band.rows) return;
  const View view = params.views[BIND_KEY_INDICES];
  const uint list = row_offset(view, tile.sequence, place.head, tile.first);
  int highest = -1;
  for (uint column = thread; column < view.columns; column += THREADS) {
    highest = greater(highest, key_indices[list + column * view.stride.column]);
  }
  if (is_bad_key_index(highest, arguments_of(tile.sequence.batch_index).kv_length)) {
    set_table_word(params.attention.table.bad_lists, tile.sequence.batch_index, 1);
  }
}
