// dq. The grid is entries, heads, row tiles, and runs of COLUMNS columns. Each element has one writer and a fixed order
// of summation, so the bits repeat.
#include "shader/kernels/score_gradients.slang"
#include "shader/kernels/spoil.slang"

OUTPUT(BIND_RESULT, uint, dq);

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  thread = index & (THREADS - 1);
  const Index place = reversed_place_of(group);
  const Tile tile = row_tile_at(place, LINES);
  const int4 span = span_of(tile);
  if (tile.sequence.is_bad) spoil_dq(dq, tile, place, thread);
  if (span.z == 0) return;
  const Head head = Head(tile.sequence, place.head);
  const int first_column = place.column * COLUMNS;

  Sums sums = {};
  [loop] for (int key = span.x; key < span.y; key += STEP) {
    const Step step = {head, tile.first, key};
    accumulate(sums, gradients_of(step, params.views[BIND_V].columns, true).scores, k, step.key_block(params.views[BIND_K]), first_column);
  }
  store_gradient(dq, result_block(params.views[BIND_RESULT], tile, place.head, tile.sequence.rows), sums,
                 tile.sequence.band.rows - tile.first, first_column, params.attention.scale);
}
