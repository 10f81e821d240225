// This is FlashAttention's forward pass on subgroup matrices; forward_tile.slang describes its grid. Each subgroup keeps
// its rows of Q and O in registers, while K and V pass through shared memory.
#include "shader/kernels/forward_tile.slang"
#include "shader/kernels/matrix/online_softmax.slang"
#include "shader/kernels/matrix/stages.slang"

[ForceInline] FragmentC[kFragments] qk(InputRows q_rows, Stage stage) {
#ifdef QUANTISED
  if (has_blocks(key_format)) {
    FragmentC s[kFragments];
    [ForceUnroll] for (int f = 0; f < kFragments; ++f) s[f] = q_rows.times_transposed_blocks(stage.k(f), stage.steps(f));
    return s;
  }
#endif
  return q_rows.times_transposed<kFragments>(stage.k(0));
}

[ForceInline] void mask_and_modify(inout FragmentC s[kFragments], FragmentInfo at, FragmentC bias_words[kFragments]) {
  if (general != 0) {
    const FragmentC added[kFragments] = at.added<kFragments>(bias_words);
    [ForceUnroll] for (int f = 0; f < kFragments; ++f) s[f] = at.advanced(f).modified(s[f], added[f]).s;
  } else {
    at.mask<kFragments>(s);
  }
}

// P = exp(S − m), and (2) O += P V.
[ForceInline] void add_pv(inout ResultRows o, inout OnlineSoftmax softmax, FragmentC s[kFragments], FragmentInfo at, Stage stage) {
  FragmentA weights[kFragments];
  [ForceUnroll] for (int f = 0; f < kFragments; ++f) {
    FragmentC p = softmax.probabilities(s[f]);
    if (drops != 0) p = times(times(p, at.advanced(f).dropout_mask()), FragmentC(early_dropout_scale()));
    weights[f] = rounded(p);
  }
  o.add_products(weights, stage.v(0));
}

#pragma warning(push)
#pragma warning(disable : 41035)  // With no tiles, nothing reads the variables that are left unset.
void attend(ForwardTile work) {
  // The prologue loads Q, and fetches the first tile of K and V.
  const Tile tile = work.tile;
  const Head head = Head(tile.sequence, work.place.head);
  Steps steps = Steps(tile, head);
  const KeysAndValues inputs = KeysAndValues(head);
  Prefetch next_k = Prefetch();
  Prefetch next_v = Prefetch();
  if (!steps.is_empty) {
    next_k = inputs.fetch_k(steps.column);
    if (STAGES == 1) next_v = inputs.fetch_v(steps.column);
  }
  const int first_row = steps.first_row;
  const InputRows q_rows = InputRows(q, query_block(params.views[BIND_Q], tile.sequence, head.number, first_row), head_columns);
  OnlineSoftmax softmax = OnlineSoftmax.empty();
  ResultRows o = ResultRows(value_columns, 1, 0);
  Stage stage = {0};
  release_stages();
#if STAGES == 2
  stage.fill(next_k, next_v);
  FragmentC last_s[kFragments];
  [ForceUnroll] for (int f = 0; f < kFragments; ++f) last_s[f] = FragmentC(params.minus_infinity);
  FragmentInfo last = {head, first_row, 0, false, Shown.all(), 0};
#endif

  [loop] do {
    {
      EACH_STEP(steps) {
        const FragmentInfo at = steps.info(loop);
        const int key = steps.column;
        const int next = steps.next_column();
        const FragmentC bias_words[kFragments] = at.fetch_biases<kFragments>();
#if STAGES == 2
        next_k = inputs.fetch_k(next);
        next_v = inputs.fetch_v(key);
        FragmentC s[kFragments] = qk(q_rows, stage);
        mask_and_modify(s, at, bias_words);
        const bool raises = softmax.must_raise_for(s);
        add_pv(o, softmax, last_s, last, stage);
        stage.flip();
        stage.fill(next_k, next_v);
        if (raises) softmax.raise_max(s, o);
        last_s = s;
        last.first_column = key;
#else
        stage.store_k(next_k);
        next_k = inputs.fetch_k(next);
        synchronize();
        FragmentC s[kFragments] = qk(q_rows, stage);
#if D_PARTS > 1
        publish_part(s);
#endif
        stage.store_v(next_v);
        next_v = inputs.fetch_v(next);
        synchronize();
#if D_PARTS > 1
        add_other_part(s);
#endif
        mask_and_modify(s, at, bias_words);
        if (softmax.must_raise_for(s)) softmax.raise_max(s, o);
        add_pv(o, softmax, s, at, stage);
#endif
      }
    }
  } while (steps.resume());
#if STAGES == 2
  add_pv(o, softmax, last_s, last, stage);
#endif

  // The epilogue stores O / l, and lse = m + log l. A row past the length may have summed anything, and ends as one
  // that sees nothing.
  const HeldRows l = softmax.l.totals();
  HeldRows factors;
  EACH_HELD_ROW(i) {
    const int row = subgroup_first_row() + held_row(i);
    SoftmaxState state = {kLowest, 0};
    if (tile.first + row < work.used_rows()) state = {max(softmax.m[i] * deferred_scale(), kLowest), l[i]};
    factors[i] = work.end_row(row, state, and(is_first_holder(), part() == 0)) / early_dropout_scale();
  }
  o.store(result, work.out_block(), factors);
}
#pragma warning(pop)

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
