// out and lse on subgroup matrices. The grid is entries, heads and row tiles.
#include "shader/kernels/matrix/stages.slang"
#include "shader/kernels/spoil.slang"

OUTPUT(BIND_LSE, uint, lse);
OUTPUT(BIND_RESULT, uint, result);

// Reducing a row goes through shared memory, so the maximum is raised only when some weight would pass this power of 2.
static const float kHeadroom = 8;
// One raise is enough. This bound ends the loop on a device that makes something else of an infinity or a NaN.
static const int kMostRaises = 64;

[ForceInline] Sum larger(Sum a, Sum b) {
  EACH_ELEMENT(e) a[e] = max(a[e], b[e]);
  return a;
}

[ForceInline] bool any_exceeds(Sum distances, float bits) {
  float largest = kLowest;
  EACH_ELEMENT(e) largest = max(largest, distances[e]);
  return WaveActiveAnyTrue(largest * (nats_per_unit() * kLog2E) > bits);
}

[ForceInline] Sum weights_of(Sum distances) {
  EACH_ELEMENT(e) distances[e] = weight_of(distances[e]);
  return distances;
}

struct Softmax {
  float own_maximum;  // of row lane(); never -inf
  Sum maximum;        // the same, spread
  Sum sum;            // of each column apart

  // Raises the maximum if these scores call for it, and rescales what has been summed.
  [ForceInline] [mutating] void make_room(Sum scores[kUnits], inout ResultLines out) {
    Sum largest = scores[0];
    [ForceUnroll] for (int u = 0; u < kUnits; ++u) largest = larger(largest, scores[u]);
    // It runs once at most. Round an `if`, NVIDIA's compiler would copy all the sums in every step.
    [loop] for (int raises = 0; and(raises < kMostRaises, any_exceeds(minus(largest, maximum), kHeadroom)); ++raises) {
      const float raised = max(own_maximum, row_maximum(largest));
      const Sum factor = spread(weight_of(own_maximum - raised));
      own_maximum = raised;
      maximum = spread(raised);
      sum = times(sum, factor);
      [ForceUnroll] for (int u = 0; u < COLUMNS / UNIT; ++u) out.units[u] = times(out.units[u], factor);
    }
  }

  [ForceInline] [mutating] Sum weigh(Sum scores) {
    const Sum weights = weights_of(minus(scores, maximum));
    sum = plus(sum, weights);
    return weights;
  }
};

// The subgroup's rows on their way through the keys.
struct Rows {
  OwnLines queries;
  Softmax softmax;
  ResultLines out;

  [ForceInline] Sum[kUnits] products(Stage stage) {
    Sum all[kUnits];
    [ForceUnroll] for (int u = 0; u < kUnits; ++u) all[u] = queries.products(stage.first_input(u));
    return all;
  }

  // Turns products into scores. It holds all of a step's branches.
  [ForceInline] [mutating] void settle(inout Sum scores[kUnits], Pairs pairs, bool needs_mask) {
    if (general != 0) {
      [ForceUnroll] for (int u = 0; u < kUnits; ++u) scores[u] = pairs.of_unit(u).modified(scores[u]).scores;
    } else if (needs_mask) {
      [ForceUnroll] for (int u = 0; u < kUnits; ++u) scores[u] = pairs.of_unit(u).within_band(scores[u]);
    }
    softmax.make_room(scores, out);
  }

  [ForceInline] [mutating] void add_values(Sum scores[kUnits], Pairs pairs, Stage stage) {
    [ForceUnroll] for (int u = 0; u < kUnits; ++u) scores[u] = softmax.weigh(scores[u]);
    if (has_dropout()) {
      [ForceUnroll] for (int u = 0; u < kUnits; ++u) {
        scores[u] = times(times(scores[u], pairs.of_unit(u).kept()), Sum(early_dropout_scale()));
      }
    }
    const Left weights[kUnits] = rounded(scores);
    [ForceUnroll] for (int u = 0; u < kUnits; ++u) out.add(weights[u], stage.second_input(u));
  }
};

// The keys run a step ahead of the values, so that the next products overlap this step's exponentials. The general
// kernels have no registers left for that.
bool looks_ahead() { return general == 0; }

#pragma warning(push)
#pragma warning(disable : 41035)  // an empty walk reads none of what it leaves unset
void attend(Index place, Tile tile) {
  const Head head = Head(tile.sequence, place.head);
  const Walk walk = Walk(tile);
  const int first_line = tile.first + first_own_line();
  FetchedLines keys;
  FetchedLines values;
  if (!walk.is_empty()) {
    keys = fetch_keys(head, walk.others.lo);
    values = fetch_values(head, walk.others.lo);
  }
  Rows rows = {OwnLines(q, rows_of(params.views[BIND_Q], tile.sequence, place.head, first_line)),
               {kLowest, Sum(kLowest), Sum(0.0F)}, ResultLines(place)};

  Stage stage = {0};
  Sum scores[kUnits];
  if (looks_ahead() && !walk.is_empty()) {
    stage.fill(keys, values);
    keys = fetch_keys(head, walk.others.lo + STEP);
    scores = rows.products(stage);
    stage.turn();
  }
  [loop] for (int key = walk.others.lo; key < walk.others.hi; key += STEP, stage.turn()) {
    const Pairs pairs = {head, first_line, key};
    if (looks_ahead()) rows.settle(scores, pairs, walk.needs_mask(key));
    stage.fill(keys, values);
    keys = fetch_keys(head, key + (looks_ahead() ? 2 : 1) * STEP);
    values = fetch_values(head, key + STEP);
    Sum products[kUnits] = rows.products(stage);
    if (!looks_ahead()) {
      rows.settle(products, pairs, walk.needs_mask(key));
      scores = products;
    }
    rows.add_values(scores, pairs, stage);
    scores = products;
  }

  const int row = first_line + lane();
  const bool is_used = row < tile.sequence.band.rows;
  const float sum = row_total(rows.softmax.sum);
  const RowEnd end = end_of_row(rows.softmax.own_maximum * nats_per_unit(), sum, is_used, place.head);
  rows.out.store(result, result_block(params.views[BIND_RESULT], tile, place.head, tile.sequence.rows), end.factor);
  if (is_present(params.views[BIND_LSE]) && place.column == 0 && lane() < UNIT_ROWS && row < length_of(tile.sequence.rows)) {
    lse[row_offset(params.views[BIND_LSE], tile.sequence, place.head, row)] = asuint(end.lse);
  }
}
#pragma warning(pop)

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  const Index place = reversed_place_of(group);
  const Tile tile = row_tile_at(place, LINES);
  if (tile.first >= length_of(tile.sequence.rows)) return;
  if (tile.sequence.is_bad) {
    spoil_out_lse(result, lse, tile, place, index);
    return;
  }
  begin();
  FOR_KNOWN_LAYOUTS(attend(place, tile))
}
