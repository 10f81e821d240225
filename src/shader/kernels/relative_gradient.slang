// This is the second half of d_relative_bias: a group adds up the strips' sums for one column, in a fixed order. The
// grid's axes are those of d_relative_bias.
#include "shader/kernels/strips.slang"
#include "shader/kernels/vote.slang"

INPUT(BIND_SOURCE, float, strip_sums);
OUTPUT(BIND_RESULT, uint, result);

groupshared float sums[THREADS];

// A diagonal is the scores whose key less their row is one number. This gives those that take a column.
Range diagonals_of(Band band, int column) {
  // The radius is below kPositionLimit / 2, so this changes no score's column, and keeps the sum within 32 bits.
  static const int kFarthest = kPositionLimit + kPositionLimit / 2;
  const int radius = params.relative_radius;
  const int offset = clamped(band.offset, -kFarthest, kFarthest);
  const int own = clamped(offset + (column - radius), -kPositionLimit, kPositionLimit);
  return {greater(select(column == 0, -kPositionLimit, own), 1 - band.rows),
          lesser(select(column == 2 * radius, kPositionLimit, own + 1), band.keys)};
}

float sum_of_diagonal(Sequence sequence, int head, int diagonal) {
  const Range strips = strips_of(sequence);
  const uint first = offset_of(params.views[BIND_SOURCE], 0, head, first_strip_of(sequence.batch_index) - strips.lo);
  const int nearest = (diagonal & -kStripKeys) / kStripKeys;
  float sum = 0;
  [ForceUnroll] for (int i = 0; i <= kStripsPerRowTile; ++i) {
    const int strip = nearest + i;
    if (strip < strips.hi) sum += strip_sums[first + strip * kStripSums + (diagonal - strip * kStripKeys + kStripRows)];
  }
  return sum;
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  const Index place = place_of(group);
  // The threads share out the many diagonals of the first and last columns, and otherwise the sequences.
  const bool is_end = or(place.column == 0, place.column == 2 * params.relative_radius);
  const int2 start = select(bool2(is_end), int2(0, thread), int2(thread, 0));
  const int2 step = select(bool2(is_end), int2(1, THREADS), int2(THREADS, 1));
  float sum = 0;
  bool is_bad = false;
  [loop] for (int batch_index = start.x; batch_index < params.attention.batch; batch_index += step.x) {
    const Sequence sequence = sequence_of(batch_index);
    const Range diagonals = diagonals_of(sequence.band, place.column);
    is_bad = or(is_bad, sequence.is_bad);
    [loop] for (int diagonal = diagonals.lo + start.y; diagonal < diagonals.hi; diagonal += step.y) {
      sum += sum_of_diagonal(sequence, place.head, diagonal);
    }
  }
  sums[thread] = sum;
  is_bad = is_true_for_any(is_bad, thread);
  if (thread != 0) return;
  for (int i = 1; i < THREADS; ++i) sum += sums[i];
  result[offset_of(params.views[BIND_RESULT], 0, place.head, 0, place.column)] = is_bad ? kNanBits : asuint(sum);
}
