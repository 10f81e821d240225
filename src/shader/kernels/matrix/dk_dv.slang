// This kernel computes dK and dV on subgroup matrices. The grid's axes are the batch, the KV heads, the tiles of keys,
// and the runs of BLOCK_D columns. Each subgroup keeps its rows of K, V, dK and dV in registers, while Q and dO pass
// through shared memory. Under GQA a group sums over all the query heads of its KV head, in a fixed order.
#define TRANSPOSED
#include "shader/kernels/matrix/score_gradients.slang"

OUTPUT(BIND_RESULT, ResultUnit, result);

// This is a thread's part of all that a stage holds for BLOCK_N queries.
struct QueryPrefetch {
  Prefetch of_q;
  Prefetch of_d_out;
  // The threads take the queries' lse, delta and factor one word each, so that no subgroup keeps the others waiting.
  static const int kRounds = (3 * BLOCK_N + THREADS - 1) / THREADS;
  float statistics[kRounds];

  __init(Head head, Source queries, Source d_outs, int first) {
    of_q = Prefetch(q, queries, first);
    of_d_out = Prefetch(d_out, d_outs, first);
    [ForceUnroll] for (int i = 0; i < kRounds; ++i) {
      const int word = thread + i * THREADS;
      // Past the length the last query's serve again, and are masked.
      const int query = lesser(first + word % BLOCK_N, head.sequence.band.rows - 1);
      uint offset = row_statistics_offset(head.sequence, head.number, query) + word / BLOCK_N % 2;
      if (renormalises != 0 && word / BLOCK_N == 2) offset = row_factor_offset(head.sequence, head.number, query);
      statistics[i] = asfloat(table[offset]);
    }
  }

  void fill(Stage stage) {
    [ForceUnroll] for (int i = 0; i < kRounds; ++i) {
      store_words(stage.lse(0) + i * THREADS / 4, (renormalises != 0 ? 3 : 2) * BLOCK_N - i * THREADS,
                  asuint(statistics[i] * (thread + i * THREADS < BLOCK_N ? lse_factor() : 1)), thread);
    }
    stage.fill(of_q, of_d_out);
  }
};

void compute_dk_dv(Index place, Tile tile) {
  // The prologue loads K and V.
  const Sequence sequence = tile.sequence;
  const int first_key = tile.first + subgroup_first_row();
  const InputRows k_rows = InputRows(k, k_block(sequence, place.head, first_key), head_columns);
  const InputRows v_rows = InputRows(v, v_block(sequence, place.head, first_key), value_columns);

  const int runs = runs_of(greater(head_columns, value_columns));
  ResultRows dk = ResultRows(head_columns, runs, place.column);
  ResultRows dv = ResultRows(value_columns, runs, place.column);
  Stage stage = {0};
  release_stages();
  [loop] for (int member = 0; member < params.attention.group_size; ++member) {
    const Head head = Head(sequence, place.head * params.attention.group_size + member);
    Steps steps = Steps(tile, head);
    if (steps.is_empty) break;
    const Source queries = Source(query_block(params.views[BIND_Q], sequence, head.number, 0), head_columns);
    const Source d_outs = Source(query_block(params.views[BIND_D_OUT], sequence, head.number, 0), value_columns);
    QueryPrefetch next = QueryPrefetch(head, queries, d_outs, steps.column);
    next.fill(stage);
    [loop] do {
      EACH_STEP(steps) {
        const FragmentInfo at = steps.info(loop);
        next = QueryPrefetch(head, queries, d_outs, steps.next_column());
        [ForceUnroll] for (int first = 0; first < kFragments; first += AT_ONCE) {
          // (1) Sᵀ = K Qᵀ
          const Products<AT_ONCE> products = Products<AT_ONCE>(k_rows, stage, first, at);
          // (2) dPᵀ = V dOᵀ
          const FragmentC dp[AT_ONCE] = v_rows.times_transposed<AT_ONCE>(stage.d_out(first));
          FragmentA p[AT_ONCE];
          FragmentA ds[AT_ONCE];
          [ForceUnroll] for (int f = 0; f < AT_ONCE; ++f) {
            FragmentC factor = FragmentC(1.0F);
            if (renormalises != 0) factor = repeated_row(stage.row_factor(first + f));
            // Pᵀ = exp(Sᵀ − lse), and dSᵀ = Pᵀ ∘ (dPᵀ − δ).
            const Gradients gradients =
                gradients_of(at.advanced(first + f), products.s[f], products.added[f], dp[f],
                             repeated_row(stage.lse(first + f)), repeated_row(stage.delta(first + f)), factor);
            p[f] = rounded(gradients.p);
            ds[f] = rounded(gradients.ds);
          }
          // (3) dV += Pᵀ dO
          dv.add_products(p, stage.d_out(first));
          // (4) dK += dSᵀ Q
          dk.add_products(ds, stage.q(first));
        }
        stage.flip();
        next.fill(stage);
      }
    } while (steps.resume());
  }

  // The epilogue stores both. With a mask and general scores, dv has no binding of its own, and is the result of a
  // second dispatch.
  HeldRows dk_factor;
  HeldRows dv_factor;
  EACH_HELD_ROW(i) {
    const bool is_used = first_key + held_row(i) < sequence.band.keys;
    dk_factor[i] = is_used ? params.attention.scale : 0;
    dv_factor[i] = is_used ? params.attention.dropout_scale / early_dropout_scale() : 0;
  }
  const Block block = result_block(params.views[BIND_RESULT], tile, place.head, sequence.keys);
  if (params.outputs == (kDk | kDv)) {
    dv.store(mask_or_dv, result_block(params.views[BIND_DV], tile, place.head, sequence.keys), dv_factor);
  }
  if (general != 0 && params.outputs == kDv) {
    dv.store(result, block, dv_factor);
  } else {
    dk.store(result, block, dk_factor);
  }
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  const Index place = place_of_keys(group);
  const Tile tile = key_tile_at(place, BLOCK_M);
  if (tile.first >= length_of(tile.sequence.keys)) return;
  if (tile.sequence.is_bad) {
    fill_dk_dv_with_nan(result, mask_or_dv, tile, place, index);
    return;
  }
  start_subgroups();
  compute_dk_dv(place, tile);
}
