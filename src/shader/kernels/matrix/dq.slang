// This kernel computes dQ on subgroup matrices. The grid's axes are the batch, the heads, the tiles of queries, and the
// runs of BLOCK_D columns. Each subgroup keeps its rows of Q, dO and dQ in registers, while K and V pass through shared
// memory.
#include "shader/kernels/matrix/score_gradients.slang"

OUTPUT(BIND_RESULT, uint, result);

#pragma warning(push)
#pragma warning(disable : 41035)  // With no tiles, nothing reads the variables that are left unset.
void compute_dq(Index place, Tile tile) {
  // The prologue loads Q, dO and the row statistics, and fetches the first tile of K and V.
  const Sequence sequence = tile.sequence;
  const Head head = Head(sequence, place.head);
  const TileIterator tiles = TileIterator(tile);
  Walk walk = tiles.walk(head);
  const int first_row = tile.first + subgroup_first_row();
  Prefetch next_k;
  Prefetch next_v;
  if (!tiles.is_empty()) {
    next_k = fetch_k(head, walk.first);
    next_v = fetch_v(head, walk.first);
  }
  const int row = first_row + lane() % MMA_M;
  const float2 statistics = {row_statistic(sequence, place.head, row, kLse) * lse_factor(),
                             row_statistic(sequence, place.head, row, kDelta)};
  const InputRows q_rows = InputRows(q, query_block(params.views[BIND_Q], sequence, place.head, first_row));
  const InputRows d_out_rows = InputRows(d_out, query_block(params.views[BIND_D_OUT], sequence, place.head, first_row));
  const FragmentC lse = broadcast_rows(statistics.x);
  const FragmentC delta = broadcast_rows(statistics.y);
  FragmentC factor = FragmentC(1.0F);
  if (renormalises != 0) factor = broadcast_rows(row_factor(sequence, place.head, row));

  ResultRows dq = ResultRows(place);
  Stage stage = {0};
  [loop] do {
    const Run run = walk.take_run();
    [loop] for (int key = run.first; key < run.end; key += BLOCK_N, stage.flip()) {
      const FragmentInfo at = tiles.info(head, run, key);
      stage.fill(next_k, next_v);
      next_k = fetch_k(head, run.ahead(key + BLOCK_N));
      next_v = fetch_v(head, run.ahead(key + BLOCK_N));

      // (1) S = Q Kᵀ
      const FragmentC s[kFragments] = masked_qk<kFragments>(q_rows, stage, 0, at);
      FragmentC ds[kFragments];
      [ForceUnroll] for (int f = 0; f < kFragments; ++f) {
        // (2) dP = dO Vᵀ
        const FragmentC dp = d_out_rows.times_transposed(stage.v(f));
        // P = exp(S − lse), and dS = P ∘ (dP − δ).
        ds[f] = gradients_of(at.advanced(f), s[f], dp, lse, delta, factor).ds;
      }

      // (5) dQ += dS K
      const FragmentA rounded_ds[kFragments] = rounded(ds);
      [ForceUnroll] for (int f = 0; f < kFragments; ++f) dq.add_product(rounded_ds[f], stage.k(f));
    }
  } while (walk.has_more_runs());

  dq.store(result, result_block(params.views[BIND_RESULT], tile, place.head, sequence.rows),
           row < sequence.band.rows ? params.attention.scale : 0);
}
#pragma warning(pop)

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  const Index place = place_of_rows(group);
  const Tile tile = row_tile_at(place, BLOCK_M);
  if (tile.first >= length_of(tile.sequence.rows)) return;
  if (tile.sequence.is_bad) {
    fill_dq_with_nan(result, tile, place, index);
    return;
  }
  discover_layouts();
  FOR_KNOWN_LAYOUTS(compute_dq(place, tile))
}
