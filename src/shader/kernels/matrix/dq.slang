// This kernel computes dQ on subgroup matrices. The grid's axes are the batch, the heads, the tiles of queries, and the
// runs of BLOCK_D columns. Each subgroup keeps its rows of Q, dO and dQ in registers, while K and V pass through shared
// memory.
#include "shader/kernels/matrix/score_gradients.slang"

OUTPUT(BIND_RESULT, ResultUnit, result);

void compute_dq(Index place, Tile tile) {
  // The prologue loads Q, dO and the row statistics, and fetches the first tile of K and V.
  const Sequence sequence = tile.sequence;
  const Head head = Head(sequence, place.head);
  Steps steps = Steps(tile, head);
  const int first_row = steps.first_row;
  const KeysAndValues inputs = KeysAndValues(head);
  Prefetch next_k = Prefetch();
  Prefetch next_v = Prefetch();
  if (!steps.is_empty) {
    next_k = inputs.fetch_k(steps.column);
    next_v = inputs.fetch_v(steps.column);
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
  release_stages();
  stage.fill(next_k, next_v);
  [loop] do {
    EACH_STEP(steps) {
      const FragmentInfo at = steps.info(loop);
      next_k = inputs.fetch_k(steps.next_column());
      next_v = inputs.fetch_v(steps.next_column());

      [ForceUnroll] for (int first = 0; first < kFragments; first += AT_ONCE) {
        // (1) S = Q Kᵀ
        const Products<AT_ONCE> products = Products<AT_ONCE>(q_rows, stage, first, at);
        // (2) dP = dO Vᵀ
        const FragmentC dp[AT_ONCE] = d_out_rows.times_transposed<AT_ONCE>(stage.v(first));
        FragmentA ds[AT_ONCE];
        [ForceUnroll] for (int f = 0; f < AT_ONCE; ++f) {
          // P = exp(S − lse), and dS = P ∘ (dP − δ).
          const Gradients gradients = gradients_of(at.advanced(first + f), products.s[f], products.added[f], dp[f],
                                                   lse.fragment(), delta.fragment(), factor.fragment());
          ds[f] = rounded(gradients.ds);
        }
        // (5) dQ += dS K
        dq.add_products(ds, stage.k(first));
      }
      stage.flip();
      stage.fill(next_k, next_v);
    }
  } while (steps.resume());

  dq.store(result, result_block(params.views[BIND_RESULT], tile, place.head, sequence.rows), scales);
}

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
