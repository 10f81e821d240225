// out and lse, by the online softmax. The grid is entries, heads, row tiles, and runs of COLUMNS columns of out.
// Steps lie at fixed keys and no row affects another, so a row's bits do not depend on the batch around it.
#include "shader/kernels/spoil.slang"
#include "shader/kernels/step.slang"

OUTPUT(BIND_LSE, uint, lse);
OUTPUT(BIND_RESULT, uint, result);

// Of the thread's rows. The maximum is never -inf, so that a hidden score's weight is always 0.
struct Softmax {
  PerLine maximum;
  PerLine sum;  // over the thread's own keys

  // Turns scores into weights, and gives the factors for what was summed before.
  [mutating] PerLine advance(inout Products scores) {
    PerLine raised = maximum;
    [ForceUnroll] for (int j = 0; j < kHeld; ++j) raised = {max(raised[0], scores.at[j][0]), max(raised[1], scores.at[j][1])};
    share(raised);
    PerLine factors;
    [ForceUnroll] for (int side = 0; side < 2; ++side) {
      float4 largest = shared_part(0, side);
      [ForceUnroll] for (int number = 1; number < kAcross; ++number) largest = max(largest, shared_part(number, side));
      float4 added = 0;
      [ForceUnroll] for (int j = 0; j < kHeld; ++j) {
        scores.at[j][side] = exp(scores.at[j][side] - largest);
        added += scores.at[j][side];
      }
      factors[side] = exp(maximum[side] - largest);
      sum[side] = fma(sum[side], factors[side], added);
      maximum[side] = largest;
    }
    return factors;
  }
};

void modify_scores(Step step, inout Products scores) {
  [loop] for (int j = 0; j < kHeld; ++j) {
    PerLine column = scores.at[0];
    [ForceUnroll] for (int side = 0; side < 2; ++side) step.modify(column[side], j, side);
    scores.rotate(column);
  }
}

void drop_weights(Step step, inout Products weights) {
  [loop] for (int j = 0; j < kHeld; ++j) {
    weights.rotate({select(step.keeps(j, 0), weights.at[0][0], float4(0)), select(step.keeps(j, 1), weights.at[0][1], float4(0))});
  }
}

void store_rows(Tile tile, Index place, Softmax softmax, Sums sums) {
  PerLine sum = summed_across(softmax.sum);
  PerLine maximum = softmax.maximum;
  const Block block = result_block(params.views[BIND_RESULT], tile, place.head, tile.sequence.rows);
  const bool writes_lse = is_present(params.views[BIND_LSE]) && place.column == 0 && across() == 0;
  [loop] for (int line = down(); line < LINES; line += kDown) {
    const RowEnd end = row_end(maximum[0].x, sum[0].x, place.head);
    store_line(result, block, sums, line, place.column * COLUMNS, end.factor);
    if (writes_lse && line < block.lines) {
      lse[row_offset(params.views[BIND_LSE], tile.sequence, place.head, tile.first + line)] = asuint(end.lse);
    }
    sum = rotated(sum);
    maximum = rotated(maximum);
  }
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  thread = index & (THREADS - 1);
  const Index place = reversed_place_of(group);
  const Tile tile = row_tile_at(place, LINES);
  const int4 span = span_of(tile);
  if (tile.sequence.is_bad) spoil_out_lse(result, lse, tile, place, thread);
  if (span.z == 0) return;
  const Head head = Head(tile.sequence, place.head);

  Softmax softmax = {{float4(kLowest), float4(kLowest)}, {float4(0), float4(0)}};
  Sums sums = {};
  [loop] for (int key = span.x; key < span.y; key += STEP) {
    const Step step = {head, tile.first, key};
    Products weights = scaled_products(step);
    if (general != 0) {
      modify_scores(step, weights);
    } else {
      step.hide(weights);
    }
    sums.scale_lines(softmax.advance(weights));
    if (has_dropout()) drop_weights(step, weights);
    accumulate(sums, weights, v, step.key_block(params.views[BIND_V]), place.column * COLUMNS);
  }
  store_rows(tile, place, softmax, sums);
}
