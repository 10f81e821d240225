// A few rows against one split of the keys. The grid is entries, KV heads, tiles of lines, and splits. It streams k and
// v once for LINES lines, in under 16 KiB of shared memory and with no subgroup operations.
#include "shader/kernels/decode/key_products.slang"

OUTPUT(BIND_RESULT, float4, parts);

// A team of threads shares a row of v. Each team has its own keys and its own running softmax, so a step
// needs no reduction over the group.
int team() { return thread >> params.decode.column_lanes_log2; }
int teams() { return THREADS >> params.decode.column_lanes_log2; }
int lanes() { return 1 << params.decode.column_lanes_log2; }
int lane() { return thread & (lanes() - 1); }
bool has_columns() { return lane() * piece_width() < params.views[BIND_V].columns; }

struct Values {
  uint4 pieces[kPieces];

  __init(int starts) {
    pieces = {};
    if (has_columns()) {
      [ForceUnroll] for (int i = 0; i < kPieces; ++i) {
        pieces[i] = fetch_piece(v, params.views[BIND_V], key_starts[starts + team() + i * teams()].y, lane());
      }
    }
  }
};

// Of four lines, over a team's keys.
struct Running {
  float4 maximum;
  float4 sum;
  float4 columns[kOctet];

  [mutating] void raise(float4 raised) {
    const float4 factor = exp(maximum - raised);
    maximum = raised;
    sum *= factor;
    [ForceUnroll] for (int j = 0; j < kOctet; ++j) columns[j] *= factor;
  }

  [mutating] void add(Values values, int first_score) {
    float4 held[kPieces];
    float4 raised = maximum;
    [ForceUnroll] for (int i = 0; i < kPieces; ++i) {
      held[i] = scores[first_score + team() + i * teams()];
      raised = max(raised, held[i]);
    }
    raise(raised);
    [ForceUnroll] for (int i = 0; i < kPieces; ++i) {
      float4 weights = exp(held[i] - maximum);
      sum += weights;
      if (has_dropout()) {
        weights = select((dropped[first_score + team() + i * teams()] & uint4(1, 2, 4, 8)) == 0, weights, float4(0));
      }
      [ForceUnroll] for (int j = 0; j < kOctet; ++j) {
        if (j < piece_width()) columns[j] = fma(weights, float4(element_of(values.pieces[i], j)), columns[j]);
      }
    }
  }

  // Gives every team the maximum and the sum of all.
  [mutating] void join_teams() {
    synchronize();
    if (lane() == 0) {
      scores[2 * team()] = maximum;
      scores[2 * team() + 1] = sum;
    }
    synchronize();
    float4 raised = maximum;
    [loop] for (int other = 0; other < teams(); ++other) raised = max(raised, scores[2 * other]);
    raise(raised);
    sum = 0;
    [loop] for (int other = 0; other < teams(); ++other) sum += scores[2 * other + 1] * exp(scores[2 * other] - raised);
  }
};

void store_parts(Task task, int split, int quad, inout Running running) {
  running.join_teams();
  [ForceUnroll] for (int side = 0; side < 2; ++side) {
    if (kQuad * side >= piece_width()) break;
    if (side > 0) synchronize();
    [ForceUnroll] for (int i = 0; i < kQuad; ++i) {
      exchange[i * THREADS + thread] = float4(running.columns[kQuad * side][i], running.columns[kQuad * side + 1][i],
                                              running.columns[kQuad * side + 2][i], running.columns[kQuad * side + 3][i]);
    }
    synchronize();
    [loop] for (int i = team(); i < kQuad; i += teams()) {
      const int row = line_rows[kQuad * quad + i];
      if (!has_columns() || row >= task.sequence.band.rows) break;
      float4 total = 0;
      [loop] for (int other = lane(); other < THREADS; other += lanes()) total += exchange[i * THREADS + other];
      const uint part = part_offset(params.views[BIND_RESULT], task.sequence, line_heads[kQuad * quad + i], row, split);
      parts[part + 1 + lane() * piece_width() / kQuad + side] = total;
      if (side == 0 && lane() == 0) parts[part] = float4(picked(running.maximum, i), picked(running.sum, i), 0, 0);
    }
  }
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  thread = index & (THREADS - 1);
  const Index place = place_of(group);
  const Tile tile = row_tile_at(place, LINES, params.attention.group_size);
  const Splits splits = Splits(tile.sequence.band);
  const Task task = {tile.sequence, int(place.head), splits.keys_of(place.column)};
  const bool has_work = place.column < splits.count() && tile.first < tile.sequence.band.rows * params.attention.group_size;
  const int4 span = int4(task.keys.lo, task.keys.hi, int(has_work), 0);
  if (span.z == 0) return;

  task.share_lines(tile.first);
  const bool finds_keys = thread >= THREADS - STEP;
  if (finds_keys) key_starts[thread % STEP] = task.starts_of(span.x + thread % STEP);
  synchronize();
  Running running[kQuads] = {};
  [ForceUnroll] for (int quad = 0; quad < kQuads; ++quad) running[quad].maximum = kLowest;

  [loop] for (int key = span.x; key < span.y; key += STEP) {
    const int starts = (key - span.x) & STEP;
    uint2 next_starts = 0;
    if (finds_keys) next_starts = task.starts_of(key + STEP + thread % STEP);
    const KeyProducts partial = KeyProducts(task, starts, key == span.x);
    Values values = Values(starts);  // on their way while the scores are finished
    const float4 products = partial.gathered();
    if (finds_keys) key_starts[STEP - starts + thread % STEP] = next_starts;
    if (thread < kQuads * STEP) share_scores(task, key + thread % STEP, products);
    synchronize();
    [loop] for (int first = 0; first < STEP; first += kPieces * teams()) {
      if (first > 0) values = Values(starts + first);
      [ForceUnroll] for (int quad = 0; quad < kQuads; ++quad) running[quad].add(values, quad * STEP + first);
    }
  }
  [ForceUnroll] for (int quad = 0; quad < kQuads; ++quad) store_parts(task, place.column, quad, running[quad]);
}
