// dk and dv on subgroup matrices. The grid is entries, KV heads, key tiles, and runs of COLUMNS columns. A group sums
// over all the query heads of its KV head, in a fixed order.
#define WRITES_DV
#include "shader/kernels/matrix/gradients.slang"

OUTPUT(BIND_RESULT, uint, result);

// Units in flight. Wide heads leave registers for only one.
static const int kAtOnce = DIM > 64 ? 1 : kUnits;

struct FetchedRows {
  FetchedLines queries;
  FetchedLines d_outs;
  float4 terms;    // the first threads fetch four rows' lse each, and the next their delta
  float4 factors;  // in a kernel that renormalises, the first threads fetch these too

  [ForceInline] __init(Head head, int first) {
    queries = FetchedLines(q, rows_of(params.views[BIND_Q], head.sequence, head.number, first));
    d_outs = FetchedLines(d_out, rows_of(params.views[BIND_D_OUT], head.sequence, head.number, first));
    terms = 0;
    factors = 0;
    if (thread >= STEP / 2) return;
    [ForceUnroll] for (int i = 0; i < 4; ++i) {
      const int row = first + thread % (STEP / 4) * 4 + i;
      terms[i] = term_of(head.sequence, head.number, row, thread / (STEP / 4));
      if (renormalises != 0) factors[i] = factor_of(head.sequence, head.number, row);
    }
  }

  [ForceInline] void fill(Stage stage) {
    if (thread < STEP / 2) store_cell(stage.lses(0) + thread, asuint(terms * (thread < STEP / 4 ? lse_factor() : 1)));
    if (renormalises != 0) {
      if (thread < STEP / 4) store_cell(stage.factors(0) + thread, asuint(factors));
    }
    stage.fill(queries, d_outs);
  }
};

void sum_dk_dv(Index place, Tile tile) {
  const Sequence sequence = tile.sequence;
  const Walk walk = Walk(tile);
  const int first_line = tile.first + first_own_line();
  const OwnLines keys = OwnLines(k, keys_of(params.views[BIND_K], sequence, place.head, first_line));
  const OwnLines values = OwnLines(v, keys_of(params.views[BIND_V], sequence, place.head, first_line));

  ResultLines dk = ResultLines(place);
  ResultLines dv = ResultLines(place);
  Stage stage = {0};
  const int members = walk.is_empty() ? 0 : params.attention.group_size;
  [loop] for (int member = 0; member < members; ++member) {
    const Head head = Head(sequence, place.head * params.attention.group_size + member);
    FetchedRows next = FetchedRows(head, walk.others.lo);
    [loop] for (int row = walk.others.lo; row < walk.others.hi; row += STEP, stage.turn()) {
      next.fill(stage);
      next = FetchedRows(head, row + STEP);
      const Pairs pairs = {head, first_line, row};
      [ForceUnroll] for (int first = 0; first < kUnits; first += kAtOnce) {
        const Sum products[kAtOnce] = score_products<kAtOnce>(keys, stage, first, pairs, walk.needs_mask(row));
        Sum both[2 * kAtOnce];
        [ForceUnroll] for (int u = 0; u < kAtOnce; ++u) {
          Sum factor = Sum(1.0F);
          if (renormalises != 0) factor = load_sum(stage.factors(first + u), 0);
          const Gradients gradients =
              gradients_of(pairs.of_unit(first + u), products[u], values.products(stage.second_input(first + u)),
                           load_sum(stage.lses(first + u), 0), load_sum(stage.deltas(first + u), 0), factor);
          both[2 * u] = gradients.weights;
          both[2 * u + 1] = gradients.scores;
        }
        const Left factors[2 * kAtOnce] = rounded(both);
        [ForceUnroll] for (int u = 0; u < kAtOnce; ++u) {
          dv.add(factors[2 * u], stage.second_input(first + u));
          dk.add(factors[2 * u + 1], stage.first_input(first + u));
        }
      }
    }
  }

  // With a mask, dv has no binding of its own, and a second dispatch stores it.
  const bool is_used = first_line + lane() < sequence.band.keys;
  const float dv_factor = is_used ? params.attention.dropout_scale / early_dropout_scale() : 0;
  const Block block = result_block(params.views[BIND_RESULT], tile, place.head, sequence.keys);
  if (params.results == (kDk | kDv)) {
    dv.store(mask, result_block(params.views[BIND_DV], tile, place.head, sequence.keys), dv_factor);
  }
  if (general != 0 && params.results == kDv) {
    dv.store(result, block, dv_factor);
  } else {
    dk.store(result, block, is_used ? params.attention.scale : 0);
  }
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  const Index place = balanced_place_of(group);
  const Tile tile = key_tile_at(place, LINES);
  if (tile.first >= length_of(tile.sequence.keys)) return;
  if (tile.sequence.is_bad) {
    spoil_dk_dv(result, mask, tile, place, index);
    return;
  }
  begin();
  FOR_KNOWN_LAYOUTS(sum_dk_dv(place, tile))
}
