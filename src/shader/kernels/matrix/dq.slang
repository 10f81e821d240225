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
  HeldRows statistics[3];
  HeldRows scales;
  EACH_HELD_ROW(i) {
    const int row = first_row + held_row(i);
    statistics[0][i] = row_statistic(sequence, place.head, row, kLse) * lse_factor();
    statistics[1][i] = row_statistic(sequence, place.head, row, kDelta);
    statistics[2][i] = renormalises != 0 ? row_factor(sequence, place.head, row) : 1;
    scales[i] = row < sequence.band.rows ? params.attention.scale : 0;
  }
  const InputRows q_rows =
      InputRows(q, query_block(params.views[BIND_Q], sequence, place.head, first_row), head_columns);
  const InputRows d_out_rows =
      InputRows(d_out, query_block(params.views[BIND_D_OUT], sequence, place.head, first_row), value_columns);
  const RowValues lse = RowValues(statistics[0]);
  const RowValues delta = RowValues(statistics[1]);
  const RowValues factor = RowValues(statistics[2]);

  ResultRows dq = ResultRows(head_columns, runs_of(head_columns), place.column);
  Stage stage = {0};
  [loop] do {
    const Run run = walk.take_run();
    [loop] for (int key = run.first; key < run.end; key += BLOCK_N, stage.flip()) {
      const FragmentInfo at = tiles.info(head, run, key);
      stage.fill(next_k, next_v);
      next_k = fetch_k(head, run.ahead(key + BLOCK_N));
      next_v = fetch_v(head, run.ahead(key + BLOCK_N));

      [ForceUnroll] for (int first = 0; first < kFragments; first += AT_ONCE) {
        // (1) S = Q Kᵀ
        const Products<AT_ONCE> products = Products<AT_ONCE>(q_rows, stage, first, at);
        // (2) dP = dO Vᵀ
        const FragmentC dp[AT_ONCE] = d_out_rows.times_transposed<AT_ONCE>(stage.v(first));
        [ForceUnroll] for (int f = 0; f < AT_ONCE; ++f) {
          // P = exp(S − lse), and dS = P ∘ (dP − δ).
          const Gradients gradients = gradients_of(at.advanced(first + f), products.s[f], products.added[f], dp[f],
                                                   lse.fragment(), delta.fragment(), factor.fragment());
          // (5) dQ += dS K
          dq.add_product(rounded(gradients.ds), stage.k(first + f));
        }
      }
    }
  } while (walk.has_more_runs());

  dq.store(result, result_block(params.views[BIND_RESULT], tile, place.head, sequence.rows), scales);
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
  start_subgroups();
  compute_dq(place, tile);
}
