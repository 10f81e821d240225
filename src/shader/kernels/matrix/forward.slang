// This is FlashAttention's forward pass on subgroup matrices; forward_tile.slang describes its grid. Each subgroup keeps
// its rows of Q and O in registers, while K and V pass through one stage, which leaves shared memory to other groups.
#define STAGES 1
#include "shader/kernels/forward_tile.slang"
#include "shader/kernels/matrix/online_softmax.slang"
#include "shader/kernels/matrix/stages.slang"

FragmentC[kFragments] qk(InputRows q_rows, Stage stage) {
#ifdef QUANTISED
  if (has_blocks(key_format)) {
    FragmentC s[kFragments];
    [ForceUnroll] for (int f = 0; f < kFragments; ++f) s[f] = q_rows.times_transposed_blocks(stage.k(f), stage.steps(f));
    return s;
  }
#endif
  return q_rows.times_transposed<kFragments>(stage.k(0));
}

void mask_and_modify(inout FragmentC s[kFragments], FragmentInfo at, FragmentC bias_words[kFragments]) {
  if (general == 0) {
    at.mask<kFragments>(s);
    return;
  }
  const FragmentC added[kFragments] = at.added<kFragments>(bias_words);
  [ForceUnroll] for (int f = 0; f < kFragments; ++f) s[f] = at.advanced(f).modified(s[f], added[f]).s;
}

// Stores O / l, and lse = m + log l. A row past the length may have summed anything, and ends as one that sees nothing.
void epilogue(ForwardTile work, OnlineSoftmax softmax, ResultRows o) {
  const HeldRows l = softmax.l.totals();
  HeldRows factors;
  EACH_HELD_ROW(i) {
    const int row = subgroup_first_row() + held_row(i);
    SoftmaxState state = {kLowest, 0};
    if (work.tile.first + row < work.used_rows()) state = {max(softmax.m[i] * deferred_scale(), kLowest), l[i]};
    factors[i] = work.end_row(row, state, and(is_first_holder(), part() == 0)) / early_dropout_scale();
  }
  o.store(result, work.out_block(), factors);
}

void attend(ForwardTile work) {
  // The prologue fetches the first step's K and V, and loads Q.
  const Head head = Head(work.tile.sequence, work.place.head);
  Steps steps = Steps(work.tile, head);
  const KeysAndValues inputs = KeysAndValues(head);
  Prefetch next_k = Prefetch();
  Prefetch next_v = Prefetch();
  if (!steps.is_empty) {
    next_k = inputs.fetch_k(steps.column);
    next_v = inputs.fetch_v(steps.column);
  }
  const InputRows q_rows =
      InputRows(q, query_block(params.views[BIND_Q], head.sequence, head.number, steps.first_row), head_columns);
  OnlineSoftmax softmax = OnlineSoftmax.empty();
  ResultRows o = ResultRows(value_columns, 1, 0);
  const Stage stage = {0};
  release_stages();

  // Each of a step's two barriers publishes one input, and frees the other's place.
  [loop] do {
    EACH_STEP(steps) {
      const FragmentInfo at = steps.info(loop);
      const FragmentC bias_words[kFragments] = at.fetch_biases<kFragments>();
      stage.store_k(next_k);
      next_k = inputs.fetch_k(steps.next_column());
      synchronize();

      // (1) S = Q Kᵀ
      FragmentC s[kFragments] = qk(q_rows, stage);
#if D_PARTS > 1
      publish_part(s);
#endif
      stage.store_v(next_v);
      next_v = inputs.fetch_v(steps.next_column());
      synchronize();
#if D_PARTS > 1
      add_other_part(s);
#endif
      mask_and_modify(s, at, bias_words);
      if (softmax.must_raise_for(s)) softmax.raise_max(s, o);

      // P = exp(S − m)
      FragmentA weights[kFragments];
      [ForceUnroll] for (int f = 0; f < kFragments; ++f) {
        FragmentC p = softmax.probabilities(s[f]);
        if (drops != 0) p = times(times(p, at.advanced(f).dropout_mask()), FragmentC(early_dropout_scale()));
        weights[f] = rounded(p);
      }

      // (2) O += P V
      o.add_products(weights, stage.v(0));
    }
  } while (steps.resume());
  epilogue(work, softmax, o);
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  const ForwardTile work = ForwardTile(group);
  if (!work.has_rows) return;
  if (work.tile.sequence.is_bad) {
    work.answer_with_nan(index);
    return;
  }
  start_subgroups();
  attend(work);
}
