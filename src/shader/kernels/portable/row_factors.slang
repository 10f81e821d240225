// Where a row's lse is too coarse to normalise its P, this kernel finds the factor that brings the row's sum to 1; see
// rules/score.h. The grid's axes are the batch, the heads and the tiles of queries. Only a tile that has such a row
// goes through its keys.
#include "shader/kernels/portable/tile.slang"
#include "shader/kernels/vote.slang"

INPUT(BIND_LSE, float, lse);
OUTPUT(BIND_RESULT, float, factors);

// A row past the sequence's end gets the last row's lse.
float lse_of(Tile tile, int head, int row) {
  const int query = lesser(tile.first + row, length_of(tile.sequence.rows) - 1);
  return lse[row_offset(params.views[BIND_LSE], tile.sequence, head, query)];
}

// Returns the sums of P for the thread's rows, over the keys from `span.x` up to `span.y`.
PerRow sums_of(Tile tile, Head head, int2 span) {
  PerRow lses;
  [ForceUnroll] for (int side = 0; side < 2; ++side) {
    [ForceUnroll] for (int i = 0; i < 4; ++i) lses[side][i] = lse_of(tile, head.number, held_rows(side)[i]);
  }
  PerRow sums = {};
  [loop] for (Walk walk = walk_of(tile, head, span); !walk.is_done(); walk.advance()) {
    const TileInfo at = tile_info(tile, head, walk);
    ScoreTile s = scaled_qk(at);
    [loop] for (int j = 0; j < kHeld; ++j) {
      PerRow column = s.at[0];
      [ForceUnroll] for (int side = 0; side < 2; ++side) {
        at.modify(column[side], j, side);
        [ForceUnroll] for (int i = 0; i < 4; ++i) sums[side][i] += exp(at_most_zero(column[side][i] - lses[side][i]));
      }
      s.rotate(column);
    }
  }
  return row_sums(sums);
}

float factor_of(float key_sum, float row_lse, int head) {
  if (!is_coarse_lse(row_lse)) return 1;
  const float sum = key_sum + exp(sink_of(head) - row_lse);
  return sum > 0 && is_sum_of_whole_row(log(sum), row_lse) ? 1 / sum : 1;
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  static_assert(BLOCK_M == THREADS, "each row has a thread");
  thread = index & (THREADS - 1);
  const Index place = place_of(group);
  const Tile tile = row_tile_at(place, BLOCK_M);
  const int4 span = span_of(tile);
  if (span.z == 0) return;
  const int rows = lesser(length_of(tile.sequence.rows) - tile.first, BLOCK_M);
  const uint first_offset = row_offset(params.views[BIND_RESULT], tile.sequence, place.head, tile.first);
  if (!is_true_for_any(is_coarse_lse(lse_of(tile, place.head, thread)), thread)) {
    if (thread < rows) factors[first_offset + thread] = 1;
    return;
  }

  PerRow sums = sums_of(tile, Head(tile.sequence, place.head), span.xy);
  if (thread_column() != 0) return;
  [loop] for (int row = thread_row(); row < rows; row += kThreadRows) {
    factors[first_offset + row] = factor_of(sums[0].x, lse_of(tile, place.head, row), place.head);
    sums = rotated(sums);
  }
}
