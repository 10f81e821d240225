// dbias. The grid is its entries, heads, row tiles and key steps, and a group sums over the axes that it broadcasts.
#include "shader/kernels/score_gradients.slang"

OUTPUT(BIND_RESULT, Atomic<uint>, result);

void add_tile(inout Products sums, Tile tile, int head_number, int first_step) {
  const int4 span = span_of(tile);
  const Head head = Head(tile.sequence, head_number);
  const int end = lesser(span.y, (first_step + params.repeats.column) * STEP);
  [loop] for (int key = greater(span.x, first_step * STEP); key < end; key += STEP) {
    const Products gradients = gradients_of({head, tile.first, key}, params.views[BIND_V].columns, false).scores;
    [ForceUnroll] for (int j = 0; j < kHeld; ++j) {
      sums.at[j] = {sums.at[j][0] + gradients.at[j][0], sums.at[j][1] + gradients.at[j][1]};
    }
  }
}

float staged_weight(int line, int other) {
  return own_at(other, line / (4 * kDown) * kDown + line % kDown)[line / kDown % 4];
}

// An output's stride is 0 only along an axis of one element, which then takes the sum of the tile along it.
void store_sums(Products sums, Index place, bool is_bad) {
  const View view = params.views[BIND_RESULT];
  const int summed_rows = view.stride.row == 0 ? LINES : 1;
  const int summed_keys = view.stride.column == 0 ? kDepth : 1;
  const int rows = view.stride.row == 0 ? 1 : lesser(params.attention.q_len - place.row * LINES, LINES);
  if (view.stride.column == 0) {
    [ForceUnroll] for (int j = kDepth / kAcross; j < kHeld; ++j) {
      [ForceUnroll] for (int side = 0; side < 2; ++side) sums.at[j % (kDepth / kAcross)][side] += sums.at[j][side];
    }
  }
  [loop] for (int first = 0; first < STEP; first += kDepth) {
    synchronize();
    stage_weights(sums, first);
    synchronize();
    const int first_key = place.column * STEP + first;
    const int keys = lesser(int(view.columns) - first_key, kDepth);
    [loop] for (int element = thread; element < rows * keys; element += THREADS) {
      const int row = element / keys;
      const int key = element % keys;
      float total = 0;
      [loop] for (int i = 0; i < summed_rows; ++i) {
        [loop] for (int j = 0; j < summed_keys; ++j) total += staged_weight(row + i, key + j);
      }
      store_bits(result, view.format, offset_of(view, place.batch, place.head, place.row * LINES + row, first_key + key),
                 is_bad ? kNanBits >> (32 - width_of(view.format)) : bits_of(total, view.format));
    }
  }
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  thread = index & (THREADS - 1);
  const Index place = place_of(group);
  Products sums = {};
  bool is_bad = false;
  [loop] for (int entry = place.batch; entry < place.batch + params.repeats.batch; ++entry) {
    const Sequence sequence = sequence_of(entry);
    is_bad = or(is_bad, sequence.is_bad);
    [loop] for (int head = place.head; head < place.head + params.repeats.head; ++head) {
      [loop] for (int tile = place.row; tile < place.row + params.repeats.row; ++tile) {
        add_tile(sums, {sequence, tile * LINES}, head, place.column);
      }
    }
  }
  store_sums(sums, place, is_bad);
}
