// out and lse on subgroup matrices. The grid is entries, heads and row tiles.
#include "shader/kernels/matrix/stages.slang"

OUTPUT(3, uint, lse);
OUTPUT(7, uint, result);

// Reducing a row goes through shared memory, so the maximum is raised only when some weight would pass this power of 2.
static const float kHeadroom = 8;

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

  // Turns scores into weights.
  [ForceInline] [mutating] void advance(inout Sum scores[kUnits], inout ResultLines out) {
    Sum largest = scores[0];
    [ForceUnroll] for (int u = 0; u < kUnits; ++u) largest = larger(largest, scores[u]);
    // It runs once at most. Round an `if`, NVIDIA's compiler would copy all the sums in every step.
    [loop] while (any_exceeds(minus(largest, maximum), kHeadroom)) {
      const float raised = max(own_maximum, row_maximum(largest));
      const Sum factor = spread(weight_of(own_maximum - raised));
      own_maximum = raised;
      maximum = spread(raised);
      sum = times(sum, factor);
      [ForceUnroll] for (int u = 0; u < COLUMNS / UNIT; ++u) out.units[u] = times(out.units[u], factor);
    }
    [ForceUnroll] for (int u = 0; u < kUnits; ++u) {
      scores[u] = weights_of(minus(scores[u], maximum));
      sum = plus(sum, scores[u]);
    }
  }
};

void attend(Index place, Tile tile) {
  const Head head = Head(tile.sequence, place.head);
  const Walk walk = Walk(tile);
  const int first_line = tile.first + first_own_line();
  FetchedKeys next = FetchedKeys(head, walk.others.lo);
  const OwnLines queries = OwnLines(q, rows_of(params.views[0], tile.sequence, place.head, first_line));

  Softmax softmax = {kLowest, Sum(kLowest), Sum(0.0F)};
  ResultLines out = ResultLines(place);
  Stage stage = {0};
  [loop] for (int key = walk.others.lo; key < walk.others.hi; key += STEP, stage.turn()) {
    stage.fill(next.keys, next.values);
    next = FetchedKeys(head, key + STEP);

    const Pairs pairs = {head, first_line, key};
    Sum scores[kUnits];
    [ForceUnroll] for (int u = 0; u < kUnits; ++u) scores[u] = queries.products(stage.first_input(u));
    if (general != 0) {
      [ForceUnroll] for (int u = 0; u < kUnits; ++u) scores[u] = pairs.of_unit(u).modified(scores[u]).scores;
    } else if (walk.needs_mask(key)) {
      [ForceUnroll] for (int u = 0; u < kUnits; ++u) scores[u] = pairs.of_unit(u).within_band(scores[u]);
    }
    softmax.advance(scores, out);
    if (has_dropout()) {
      [ForceUnroll] for (int u = 0; u < kUnits; ++u) {
        scores[u] = times(times(scores[u], pairs.of_unit(u).kept()), Sum(early_dropout_scale()));
      }
    }
    const Left weights[kUnits] = rounded(scores);
    [ForceUnroll] for (int u = 0; u < kUnits; ++u) out.add(weights[u], stage.second_input(u));
  }

  const int row = first_line + lane();
  const bool is_used = row < tile.sequence.band.rows;
  const float sum = row_total(softmax.sum);
  const RowEnd end = end_of_row(softmax.own_maximum * nats_per_unit(), sum, is_used, place.head);
  out.store(result, result_block(params.views[7], tile, place.head, tile.sequence.rows), end.factor);
  if (is_present(params.views[3]) && place.column == 0 && lane() < UNIT_ROWS && row < length_of(tile.sequence.rows)) {
    lse[row_offset(params.views[3], tile.sequence, place.head, row)] = asuint(end.lse);
  }
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  const Index place = reversed_place_of(group);
  const Tile tile = row_tile_at(place, LINES);
  if (tile.first >= length_of(tile.sequence.rows)) return;
  begin(index);
  FOR_KNOWN_LAYOUTS(attend(place, tile))
}
