// dk and dv. The grid is entries, KV heads, key tiles, and runs of COLUMNS columns. A group sums over all the query
// heads of its KV head, in a fixed order, so the bits repeat.
#define WRITES_DV
#include "shader/kernels/score_gradients.slang"
#include "shader/kernels/spoil.slang"

OUTPUT(BIND_RESULT, uint, result);

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  thread = index & (THREADS - 1);
  const Index place = balanced_place_of(group);
  const Tile tile = key_tile_at(place, LINES);
  const int4 span = span_of(tile);
  if (tile.sequence.is_bad) spoil_dk_dv(result, mask, tile, place, thread);
  if (span.z == 0) return;
  const int first_column = place.column * COLUMNS;
  const bool sums_dk = (params.results & kDk) != 0 && first_column < params.views[BIND_K].columns;
  const bool sums_dv = (params.results & kDv) != 0 && first_column < params.views[BIND_V].columns;

  Sums dk = {};
  Sums dv = {};
  [loop] for (int member = 0; member < params.attention.group_size; ++member) {
    const Head head = Head(tile.sequence, place.head * params.attention.group_size + member);
    [loop] for (int row = span.x; row < span.y; row += STEP) {
      const Step step = {head, tile.first, row};
      const StepGradients gradients = gradients_of(step, sums_dk ? params.views[BIND_V].columns : 0, true);
      if (sums_dv) accumulate(dv, gradients.weights, d_out, step.row_block(params.views[BIND_D_OUT]), first_column);
      if (sums_dk) accumulate(dk, gradients.scores, q, step.row_block(params.views[BIND_Q]), first_column);
    }
  }

  const int length = tile.sequence.band.keys - tile.first;
  if (params.results == (kDk | kDv)) {
    store_gradient(mask, result_block(params.views[BIND_DV], tile, place.head, tile.sequence.keys), dv, length, first_column,
                   params.attention.dropout_scale);
  }
  if (params.results == kDv) dk = dv;
  store_gradient(result, result_block(params.views[BIND_RESULT], tile, place.head, tile.sequence.keys), dk, length, first_column,
                 params.results == kDv ? params.attention.dropout_scale : params.attention.scale);
}
