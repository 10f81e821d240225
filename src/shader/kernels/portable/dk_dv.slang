// This kernel computes dK and dV in f32 arithmetic. The grid's axes are the batch, the KV heads, the tiles of keys, and
// the runs of BLOCK_D columns. Under GQA a group sums over all the query heads of its KV head in a fixed order, so the
// bits repeat.
#define TRANSPOSED
#include "shader/kernels/bad_sequence.slang"
#include "shader/kernels/portable/score_gradients.slang"

OUTPUT(BIND_RESULT, uint, result);

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  thread = index & (THREADS - 1);
  const Index place = place_of_keys(group);
  const Tile tile = key_tile_at(place, BLOCK_M);
  const int4 span = span_of(tile);
  if (tile.sequence.is_bad) fill_dk_dv_with_nan(result, mask_or_dv, tile, place, thread);
  if (span.z == 0) return;
  const int first_column = place.column * result_columns;
  const bool sums_dk = (params.outputs & kDk) != 0 && first_column < params.views[BIND_K].columns;
  const bool sums_dv = (params.outputs & kDv) != 0 && first_column < params.views[BIND_V].columns;

  ResultTile dk = {};
  ResultTile dv = {};
  [loop] for (int member = 0; member < params.attention.group_size; ++member) {
    const Head head = Head(tile.sequence, place.head * params.attention.group_size + member);
    [loop] for (Walk walk = walk_of(tile, head, span.xy); !walk.is_done(); walk.advance()) {
      const TileInfo at = tile_info(tile, head, walk);
      // (1) Sᵀ = K Qᵀ and (2) dPᵀ = V dOᵀ give Pᵀ and dSᵀ.
      const TileGradients gradients = gradients_of(at, sums_dk ? params.views[BIND_V].columns : 0, true);
      // (3) dV += Pᵀ dO. Stopping at the last query would make NVIDIA's compiler copy both sums in every step.
      if (sums_dv) gemm_nn(dv, gradients.p, d_out, at.query_rows(params.views[BIND_D_OUT]), first_column, BLOCK_N);
      // (4) dK += dSᵀ Q
      if (sums_dk) gemm_nn(dk, gradients.ds, q, at.query_rows(params.views[BIND_Q]), first_column, BLOCK_N);
    }
  }

  const int length = tile.sequence.band.keys - tile.first;
  if (params.outputs == (kDk | kDv)) {
    store_gradient(mask_or_dv, result_block(params.views[BIND_DV], tile, place.head, tile.sequence.keys), dv, length,
                   first_column, params.attention.dropout_scale);
  }
  // With a mask and general scores, dv has no binding of its own, and is the result of a second dispatch.
  if (params.outputs == kDv) dk = dv;
  store_gradient(result, result_block(params.views[BIND_RESULT], tile, place.head, tile.sequence.keys), dk, length,
                 first_column, params.outputs == kDv ? params.attention.dropout_scale : params.attention.scale);
}
