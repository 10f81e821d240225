// dsinks, with one group for each head. A sink is a key whose value is zero.
#include "rules/score.h"
#include "shader/kernels/sequence.slang"

OUTPUT(BIND_RESULT, uint, result);

groupshared float sums[THREADS];

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  const int head = place_of(group).head;
  const float sink = table_float(params.attention.table.sinks, head);
  float sum = 0;
  bool is_bad = false;
  for (int entry = 0; entry < params.attention.batch; ++entry) {
    const Sequence sequence = sequence_of(entry);
    is_bad = or(is_bad, sequence.is_bad);
    for (int row = thread; row < length_of(sequence.rows); row += THREADS) {
      const float2 terms = row_terms_of(sequence, head, row);
      float factor = 1;
      if (params.attention.table.row_factors != kAbsent) factor = row_factor_of(sequence, head, row);
      if (terms.y != 0) sum += score_gradient(exp(sink - terms.x) * factor, 0, terms.y);
    }
  }
  sums[thread] = sum;
  synchronize();
  if (thread != 0) return;
  for (int other = 1; other < THREADS; ++other) sum += sums[other];
  result[offset_of(params.views[BIND_RESULT], 0, head, 0)] = is_bad ? kNanBits : asuint(sum);
}
