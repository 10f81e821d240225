// dq on subgroup matrices. The grid is entries, heads, row tiles, and runs of COLUMNS columns.
#include "shader/kernels/matrix/gradients.slang"

OUTPUT(BIND_RESULT, uint, result);

#pragma warning(push)
#pragma warning(disable : 41035)  // an empty walk reads none of what it leaves unset
void sum_dq(Index place, Tile tile) {
  const Sequence sequence = tile.sequence;
  const Head head = Head(sequence, place.head);
  const Walk walk = Walk(tile);
  const int first_line = tile.first + first_own_line();
  FetchedLines keys;
  FetchedLines values;
  if (!walk.is_empty()) {
    keys = fetch_keys(head, walk.others.lo);
    values = fetch_values(head, walk.others.lo);
  }
  const int row = first_line + lane() % UNIT_ROWS;
  const float2 terms = {term_of(sequence, place.head, row, 0) * lse_factor(), term_of(sequence, place.head, row, 1)};
  const OwnLines queries = OwnLines(q, rows_of(params.views[BIND_Q], sequence, place.head, first_line));
  const OwnLines d_outs = OwnLines(d_out, rows_of(params.views[BIND_D_OUT], sequence, place.head, first_line));
  const Sum lse = spread(terms.x);
  const Sum delta = spread(terms.y);
  Sum factor = Sum(1.0F);
  if (renormalises != 0) factor = spread(factor_of(sequence, place.head, row));

  ResultLines dq = ResultLines(place);
  Stage stage = {0};
  [loop] for (int key = walk.others.lo; key < walk.others.hi; key += STEP, stage.turn()) {
    stage.fill(keys, values);
    keys = fetch_keys(head, key + STEP);
    values = fetch_values(head, key + STEP);
    const Pairs pairs = {head, first_line, key};
    Sum scores[kUnits] = score_products<kUnits>(queries, stage, 0, pairs, walk.needs_mask(key));
    [ForceUnroll] for (int u = 0; u < kUnits; ++u) {
      const Sum d_weights = d_outs.products(stage.second_input(u));
      scores[u] = gradients_of(pairs.of_unit(u), scores[u], d_weights, lse, delta, factor).scores;
    }
    const Left factors[kUnits] = rounded(scores);
    [ForceUnroll] for (int u = 0; u < kUnits; ++u) dq.add(factors[u], stage.first_input(u));
  }
  dq.store(result, result_block(params.views[BIND_RESULT], tile, place.head, sequence.rows),
           row < sequence.band.rows ? params.attention.scale : 0);
}
#pragma warning(pop)

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  const Index place = reversed_place_of(group);
  const Tile tile = row_tile_at(place, LINES);
  if (tile.first >= length_of(tile.sequence.rows)) return;
  if (tile.sequence.is_bad) {
    spoil_dq(result, tile, place, index);
    return;
  }
  begin();
  FOR_KNOWN_LAYOUTS(sum_dq(place, tile))
}
