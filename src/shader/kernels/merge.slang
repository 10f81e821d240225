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
  const uint statistics = row + part.columns;
  const bool is_first = params.is_first_part != 0;

  const float lse = asfloat(part_lse[offset_of(params.views[BIND_SOURCE_LSE], at.batch, at.head, at.row)]);
  SoftmaxState earlier = {kLowest, 0};
  if (!is_first) earlier = {state[statistics], state[statistics + 1]};
  const SoftmaxMerge merged = merge_softmax(earlier, {lse, 1});
  SoftmaxResult end = {1, merged.state.max};
  if (params.is_last_part != 0) end = finish_softmax(merged.state, params.minus_infinity);

  for (uint column = 0; column < part.columns; ++column) {
    float value = is_first ? 0 : state[row + column] * merged.a_factor;
    // The out of a part that saw no key may hold anything.
    if (lse != params.minus_infinity) {
      value += merged.b_factor * load(part_out, part.format, offset_of(part, at.batch, at.head, at.row, column));
    }
    state[row + column] = value * end.factor;
  }
  state[statistics] = end.lse;
  state[statistics + 1] = merged.state.sum;
}
