// This kernel folds one part into a running merge, with one thread for each row. A row of the state holds the weighted
// sum of the outs, then the running max of the lses, and then the running sum. The last part turns these into out and
// lse.
#include "shader/kernels/memory.slang"

INPUT(BIND_SOURCE, uint, part_out);
INPUT(BIND_SOURCE_LSE, uint, part_lse);
OUTPUT(BIND_RESULT, float, state);

[numthreads(THREADS, 1, 1)]
void main(uint thread: SV_DispatchThreadID) {
  const Index at = place_of(thread);
  if (is_past_the_box(at)) return;
  const View part = params.views[BIND_SOURCE];
  const uint row = offset_of(params.views[BIND_RESULT], at.batch, at.head, at.row);
  const uint terms = row + part.columns;
  const bool is_first = params.is_first_part != 0;
  const bool is_last = params.is_last_part != 0;

  const float lse = asfloat(part_lse[offset_of(params.views[BIND_SOURCE_LSE], at.batch, at.head, at.row)]);
  const float earlier = is_first ? kLowest : state[terms];
  const float maximum = max(earlier, lse);
  const float factor = exp(earlier - maximum);
  const float weight = exp(lse - maximum);
  const float sum = (is_first ? 0 : state[terms + 1] * factor) + weight;
  const float divisor = is_last && sum != 0 ? sum : 1;
  for (uint column = 0; column < part.columns; ++column) {
    float value = is_first ? 0 : state[row + column] * factor;
    if (lse != params.minus_infinity) {
      value += weight * load(part_out, part.format, offset_of(part, at.batch, at.head, at.row, column));
    }
    state[row + column] = value / divisor;
  }
  state[terms] = !is_last ? maximum : sum == 0 ? params.minus_infinity : maximum + log(sum);
  state[terms + 1] = sum;
}
