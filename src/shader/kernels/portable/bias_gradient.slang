// This kernel computes dbias, which is dS summed over the axes that the bias broadcasts. The grid's axes are dbias's
// batch, heads, tiles of queries and tiles of keys.
#include "shader/kernels/portable/summed_gradients.slang"

OUTPUT(BIND_RESULT, Atomic<uint>, result);

// An output's stride is 0 only along an axis of one element, which then takes the sum of the tile along it.
void store_sums(ScoreTile sums, Index place, bool is_bad) {
  const View view = params.views[BIND_RESULT];
  const int summed_rows = view.stride.row == 0 ? BLOCK_M : 1;
  const int summed_keys = view.stride.column == 0 ? kDepth : 1;
  const int rows = view.stride.row == 0 ? 1 : lesser(params.attention.q_len - place.row * BLOCK_M, BLOCK_M);
  if (view.stride.column == 0) {
    [ForceUnroll] for (int j = kDepth / kThreadColumns; j < kHeld; ++j) {
      [ForceUnroll] for (int side = 0; side < 2; ++side) {
        sums.at[j % (kDepth / kThreadColumns)][side] += sums.at[j][side];
      }
    }
  }
  [loop] for (int first = 0; first < BLOCK_N; first += kDepth) {
    synchronize();
    stage_a(sums, first);
    synchronize();
    const int first_key = place.column * BLOCK_N + first;
    const int keys = lesser(int(view.columns) - first_key, kDepth);
    [loop] for (int element = thread; element < rows * keys; element += THREADS) {
      const int row = element / keys;
      const int key = element % keys;
      float total = 0;
      [loop] for (int i = 0; i < summed_rows; ++i) {
        [loop] for (int j = 0; j < summed_keys; ++j) total += staged_sum(row + i, key + j);
      }
      store_bits(result, view.format,
                 offset_of(view, place.batch, place.head, place.row * BLOCK_M + row, first_key + key),
                 is_bad ? kNanBits >> (32 - width_of(view.format)) : bits_of(total, view.format));
    }
  }
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  thread = index & (THREADS - 1);
  const Index place = place_of(group);
  ScoreTile sums = {};
  bool is_bad = false;
  const Range keys = {int(place.column * BLOCK_N), int((place.column + params.repeats.column) * BLOCK_N)};
  [loop] for (int batch_index = place.batch; batch_index < place.batch + params.repeats.batch; ++batch_index) {
    const Sequence sequence = sequence_of(batch_index);
    is_bad = or(is_bad, sequence.is_bad);
    [loop] for (int head = place.head; head < place.head + params.repeats.head; ++head) {
      [loop] for (int tile = place.row; tile < place.row + params.repeats.row; ++tile) {
        add_gradients(sums, {sequence, tile * BLOCK_M}, Head(sequence, head), keys);
      }
    }
  }
  store_sums(sums, place, is_bad);
}
