// This kernel computes dQ in f32 arithmetic. The grid's axes are the batch, the heads, the tiles of queries, and the
// runs of BLOCK_D columns. Each element has one writer and a fixed order of summation, so the bits repeat.
#include "shader/kernels/bad_sequence.slang"
#include "shader/kernels/portable/score_gradients.slang"

OUTPUT(BIND_RESULT, uint, result);

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  thread = index & (THREADS - 1);
  const Index place = place_of_rows(group);
  const Tile tile = row_tile_at(place, BLOCK_M);
  const int4 span = span_of(tile);
  if (tile.sequence.is_bad) fill_dq_with_nan(result, tile, place, thread);
  if (span.z == 0) return;
  const Head head = Head(tile.sequence, place.head);
  const int first_column = place.column * result_columns;

  ResultTile dq = {};
  [loop] for (Walk walk = walk_of(tile, head, span.xy); !walk.is_done(); walk.advance()) {
    const TileInfo at = tile_info(tile, head, walk);
    // (1) S = Q Kᵀ and (2) dP = dO Vᵀ give dS = P ∘ (dP − δ).
    const ScoreTile ds = gradients_of(at, params.views[BIND_V].columns, true).ds;
    // (5) dQ += dS K
    gemm_nn(dq, ds, k, at.k_rows(), first_column);
  }
  store_gradient(result, result_block(params.views[BIND_RESULT], tile, place.head, tile.sequence.rows), dq,
                 tile.sequence.band.rows - tile.first, first_column, params.attention.scale);
}
