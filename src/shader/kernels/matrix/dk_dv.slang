// This kernel computes dK and dV on subgroup matrices. The grid's axes are the batch, the KV heads, the tiles of keys,
// and the runs of BLOCK_D columns. Each subgroup keeps its rows of K, V, dK and dV in registers, while Q and dO pass
// through shared memory. Under GQA a group sums over all the query heads of its KV head, in a fixed order.
#define TRANSPOSED
#include "shader/kernels/matrix/score_gradients.slang"

OUTPUT(BIND_RESULT, uint, result);

// This many fragments of Sᵀ are in flight together. Wide heads leave registers for only one.
static const int kAtOnce = HEAD_DIM > 64 ? 1 : kFragments;

// This is a thread's part of all that a stage holds for BLOCK_N queries.
struct QueryPrefetch {
  Prefetch of_q;
  Prefetch of_d_out;
  // The threads take the queries' lse, delta and factor one word each, so that no subgroup keeps the others waiting.
  static const int kRounds = (3 * BLOCK_N + THREADS - 1) / THREADS;
  float statistics[kRounds];

  [ForceInline] __init(Head head, int first) {
    of_q = Prefetch(q, query_block(params.views[BIND_Q], head.sequence, head.number, first));
    of_d_out = Prefetch(d_out, query_block(params.views[BIND_D_OUT], head.sequence, head.number, first));
    [ForceUnroll] for (int i = 0; i < kRounds; ++i) {
      const int word = thread + i * THREADS;
      const int query = first + word % BLOCK_N;
      statistics[i] = 0;
      if (word < 2 * BLOCK_N) statistics[i] = row_statistic(head.sequence, head.number, query, word / BLOCK_N);
      if (renormalises != 0 && word / BLOCK_N == 2) statistics[i] = row_factor(head.sequence, head.number, query);
    }
  }

  [ForceInline] void fill(Stage stage) {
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
  const TileIterator tiles = TileIterator(tile);
  const int first_key = tile.first + subgroup_first_row();
  const InputRows k_rows = InputRows(k, k_block(sequence, place.head, first_key));
  const InputRows v_rows = InputRows(v, v_block(sequence, place.head, first_key));

  ResultRows dk = ResultRows(place);
  ResultRows dv = ResultRows(place);
  Stage stage = {0};
  const int members = tiles.is_empty() ? 0 : params.attention.group_size;
  [loop] for (int member = 0; member < members; ++member) {
    const Head head = Head(sequence, place.head * params.attention.group_size + member);
    Walk walk = tiles.walk(head);
    QueryPrefetch next = QueryPrefetch(head, walk.first);
    [loop] do {
      const Run run = walk.take_run();
      [loop] for (int query = run.first; query < run.end; query += BLOCK_N, stage.flip()) {
        const FragmentInfo at = tiles.info(head, run, query);
        next.fill(stage);
        next = QueryPrefetch(head, run.ahead(query + BLOCK_N));
        [ForceUnroll] for (int first = 0; first < kFragments; first += kAtOnce) {
          // (1) Sᵀ = K Qᵀ
          const FragmentC s[kAtOnce] = masked_qk<kAtOnce>(k_rows, stage, first, at);
          FragmentC p_and_ds[2 * kAtOnce];
          [ForceUnroll] for (int f = 0; f < kAtOnce; ++f) {
            // Loading with a pitch of 0 repeats the queries' numbers in every row.
            FragmentC factor = FragmentC(1.0F);
            if (renormalises != 0) factor = load_c(stage.row_factor(first + f), 0);
            const FragmentInfo fragment = at.advanced(first + f);
            // (2) dPᵀ = V dOᵀ
            const FragmentC dp = v_rows.times_transposed(stage.d_out(first + f));
            // Pᵀ = exp(Sᵀ − lse), and dSᵀ = Pᵀ ∘ (dPᵀ − δ).
            const Gradients gradients = gradients_of(fragment, s[f], dp, load_c(stage.lse(first + f), 0),
                                                     load_c(stage.delta(first + f), 0), factor);
            p_and_ds[2 * f] = gradients.p;
            p_and_ds[2 * f + 1] = gradients.ds;
          }
          const FragmentA rounded_p_and_ds[2 * kAtOnce] = rounded(p_and_ds);
          [ForceUnroll] for (int f = 0; f < kAtOnce; ++f) {
            // (3) dV += Pᵀ dO
            dv.add_product(rounded_p_and_ds[2 * f], stage.d_out(first + f));
            // (4) dK += dSᵀ Q
            dk.add_product(rounded_p_and_ds[2 * f + 1], stage.q(first + f));
          }
        }
      }
    } while (walk.has_more_runs());
  }

  // The epilogue stores both. With a mask and general scores, dv has no binding of its own, and is the result of a
  // second dispatch.
  const bool is_used = first_key + lane() < sequence.band.keys;
  const float dv_factor = is_used ? params.attention.dropout_scale / early_dropout_scale() : 0;
  const Block block = result_block(params.views[BIND_RESULT], tile, place.head, sequence.keys);
  if (params.outputs == (kDk | kDv)) {
    dv.store(mask_or_dv, result_block(params.views[BIND_DV], tile, place.head, sequence.keys), dv_factor);
  }
  if (general != 0 && params.outputs == kDv) {
    dv.store(result, block, dv_factor);
  } else {
    dk.store(result, block, is_used ? params.attention.scale : 0);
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
  discover_layouts();
  FOR_KNOWN_LAYOUTS(compute_dk_dv(place, tile))
}
