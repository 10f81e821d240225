// The factor that brings each row's probabilities to a sum of 1 where its lse is too coarse to; see rules/score.h. The
// grid is entries, heads and row tiles. Only a tile that has such a row goes through its keys.
#include "shader/kernels/step.slang"
#include "shader/kernels/vote.slang"

INPUT(BIND_LSE, float, lse);
OUTPUT(BIND_RESULT, float, factors);

// A row past the sequence's end gets the last one's.
float lse_of(Tile tile, int head, int line) {
  const int row = lesser(tile.first + line, length_of(tile.sequence.rows) - 1);
  return lse[row_offset(params.views[BIND_LSE], tile.sequence, head, row)];
}

// Of the probabilities of the thread's lines, over the keys from `span.x` to `span.y`.
PerLine sums_of(Tile tile, Head head, int2 span) {
  PerLine lses;
  [ForceUnroll] for (int side = 0; side < 2; ++side) {
    [ForceUnroll] for (int i = 0; i < 4; ++i) lses[side][i] = lse_of(tile, head.number, held_lines(side)[i]);
  }
  PerLine sums = {};
  [loop] for (int key = span.x; key < span.y; key += STEP) {
    const Step step = {head, tile.first, key};
    Products products = scaled_products(step);
    [loop] for (int j = 0; j < kHeld; ++j) {
      PerLine scores = products.at[0];
      [ForceUnroll] for (int side = 0; side < 2; ++side) {
        step.modify(scores[side], j, side);
        [ForceUnroll] for (int i = 0; i < 4; ++i) sums[side][i] += exp(at_most_zero(scores[side][i] - lses[side][i]));
      }
      products.rotate(scores);
    }
  }
  return summed_across(sums);
}

float factor_of(float key_sum, float row_lse, int head) {
  if (!is_coarse_lse(row_lse)) return 1;
  float sum = key_sum;
  if (params.attention.table.sinks != kAbsent) sum += exp(table_float(params.attention.table.sinks, head) - row_lse);
  return sum > 0 && is_sum_of_whole_row(log(sum), row_lse) ? 1 / sum : 1;
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  static_assert(LINES == THREADS, "each row has a thread");
  thread = index & (THREADS - 1);
  const Index place = place_of(group);
  const Tile tile = row_tile_at(place, LINES);
  const int4 span = span_of(tile);
  if (span.z == 0) return;
  const int lines = lesser(length_of(tile.sequence.rows) - tile.first, LINES);
  const uint first_offset = row_offset(params.views[BIND_RESULT], tile.sequence, place.head, tile.first);
  if (!is_true_for_any(is_coarse_lse(lse_of(tile, place.head, thread)), thread)) {
    if (thread < lines) factors[first_offset + thread] = 1;
    return;
  }

  PerLine sums = sums_of(tile, Head(tile.sequence, place.head), span.xy);
  if (across() != 0) return;
  [loop] for (int line = down(); line < lines; line += kDown) {
    factors[first_offset + line] = factor_of(sums[0].x, lse_of(tile, place.head, line), place.head);
    sums = rotated(sums);
  }
}
