// This is the first half of d_relative_bias: a group sums dS along the diagonals of one strip. The grid's axes are the
// batch, the heads and the strips, which in a varlen batch are those of all sequences.
#include "shader/kernels/portable/summed_gradients.slang"
#include "shader/kernels/strips.slang"

OUTPUT(BIND_RESULT, float, result);

int owner_of(Index place) {
  int batch_index = place.batch;
  if (params.attention.table.cu_seqlens_q == kAbsent) return batch_index;
  [loop] for (int end = params.attention.batch; end - batch_index > 1;) {
    const int middle = (batch_index + end) / 2;
    if (first_strip_of(middle) <= place.row) {
      batch_index = middle;
    } else {
      end = middle;
    }
  }
  return batch_index;
}

void store_diagonals(ScoreTile sums, uint offset) {
  static_assert(kStripSums <= 2 * THREADS, "each thread takes two diagonals");
  float2 totals = 0;
  [loop] for (int first = 0; first < BLOCK_N; first += kDepth) {
    synchronize();
    stage_a(sums, first);
    synchronize();
    [loop] for (int column = 0; column < kDepth; ++column) {
      [ForceUnroll] for (int i = 0; i < 2; ++i) {
        const int row = first + column + BLOCK_M - (thread + i * THREADS);
        if (contains({0, BLOCK_M}, row)) totals[i] += staged_sum(row, column);
      }
    }
  }
  result[offset + thread] = totals.x;
  if (thread + THREADS < kStripSums) result[offset + thread + THREADS] = totals.y;
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  static_assert(BLOCK_M == kStripRows && BLOCK_N == kStripKeys, "a strip is made of the kernel's tiles");
  thread = index & (THREADS - 1);
  const Index place = place_of(group);
  const Sequence sequence = sequence_of(owner_of(place));
  const int first_strip = first_strip_of(sequence.batch_index);
  const int number = select(params.attention.table.cu_seqlens_q == kAbsent, first_strip, 0) + place.row;
  const Range strips = strips_of(sequence);
  if (!contains({0, length_of(strips)}, number - first_strip)) return;
  const int distance = (strips.lo + number - first_strip) * BLOCK_N;
  const Head head = Head(sequence, place.head);
  const int end = lesser(sequence.band.rows, sequence.band.keys - distance);
  ScoreTile sums = {};
  [loop] for (int row = greater(-distance, 0) & -BLOCK_M; row < end; row += BLOCK_M) {
    add_gradients(sums, {sequence, row}, head, {row + distance, row + distance + BLOCK_N});
  }
  store_diagonals(sums, offset_of(params.views[BIND_RESULT], 0, place.head, number));
}
