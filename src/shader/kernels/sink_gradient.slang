// This kernel computes dsinks, with one group for each head. A sink is a key whose value row is zero, so its dP is 0.
#include "rules/score.h"
#include "shader/kernels/sequence.slang"

OUTPUT(BIND_RESULT, uint, dsinks);

groupshared float sums[THREADS];

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  const int head = place_of(group).head;
  const float sink = sink_of(head);
  float sum = 0;
  bool is_bad = false;
  for (int batch_index = 0; batch_index < params.attention.batch; ++batch_index) {
    const Sequence sequence = sequence_of(batch_index);
    is_bad = or(is_bad, sequence.is_bad);
    for (int row = thread; row < length_of(sequence.rows); row += THREADS) {
      const float2 statistics = row_statistics_of(sequence, head, row);
      float factor = 1;
      if (params.attention.table.row_factors != kAbsent) factor = row_factor_of(sequence, head, row);
      if (statistics.y != 0) sum += score_gradient(exp(sink - statistics.x) * factor, 0, statistics.y);
    }
  }
  sums[thread] = sum;
  synchronize();
  if (thread != 0) return;
  for (int i = 1; i < THREADS; ++i) sum += sums[i];
  dsinks[offset_of(params.views[BIND_RESULT], 0, head, 0)] = is_bad ? kNanBits : asuint(sum);
}
