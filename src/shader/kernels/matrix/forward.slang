// This is FlashAttention's forward pass on subgroup matrices; forward_tile.slang describes its grid. Each subgroup keeps
// its rows of Q and O in registers, while K and V pass through shared memory.
#include "shader/kernels/forward_tile.slang"
#include "shader/kernels/matrix/stages.slang"

#ifndef AT_ONCE
#define AT_ONCE kFragments
#endif

// Reducing a row takes time, so the running max is raised only when some P would pass this power of 2.
static const float kHeadroom = 8;
// One raise is enough. This bound ends the loop on a device that makes something else of an infinity or a NaN.
static const int kMostRaises = 64;

FragmentC larger(FragmentC a, FragmentC b) {
  EACH_ELEMENT(e) a[e] = max(a[e], b[e]);
  return a;
}

bool any_exceeds(FragmentC distances, float bits) {
  float largest = kLowest;
  EACH_ELEMENT(e) largest = max(largest, distances[e]);
  return WaveActiveAnyTrue(largest * (deferred_scale() * kLog2E) > bits);
}

FragmentC exponentials(FragmentC distances) {
  EACH_ELEMENT(e) distances[e] = scaled_exp(distances[e]);
  return distances;
}

struct OnlineSoftmax {
  RowValues m;  // The running max is never -inf.
  RowSums l;

  [ForceInline] static OnlineSoftmax empty() {
    HeldRows lowest;
    EACH_HELD_ROW(i) lowest[i] = kLowest;
    return {RowValues(lowest), RowSums(0.0F)};
  }

  // Raises the running max if S calls for it, and rescales l and O to match.
  [ForceInline] [mutating] void raise_max(FragmentC s[AT_ONCE], inout ResultRows o) {
    FragmentC largest = s[0];
    [ForceUnroll] for (int f = 0; f < AT_ONCE; ++f) largest = larger(largest, s[f]);
    // This loop runs once at most. Round an `if`, NVIDIA's compiler would copy all the accumulators for every tile.
#ifdef RAISE_IF
    if (any_exceeds(minus(largest, m.fragment()), kHeadroom)) {
#elif defined(RAISE_ALWAYS)
    {
#else
    [loop] for (int raises = 0; and(raises < kMostRaises, any_exceeds(minus(largest, m.fragment()), kHeadroom)); ++raises) {
#endif
      HeldRows new_m = row_max(largest);
      HeldRows factors;
      EACH_HELD_ROW(i) {
        new_m[i] = max(m.held[i], new_m[i]);
        factors[i] = scaled_exp(m.held[i] - new_m[i]);
      }
      const RowValues rescale = RowValues(factors);
      m = RowValues(new_m);
      l.scale(rescale);
      o.scale(rescale.fragment());
    }
  }

  // Returns P = exp(S − m), and adds it to l.
  [ForceInline] [mutating] FragmentC probabilities(FragmentC s) {
    const FragmentC p = exponentials(minus(s, m.fragment()));
    l.add(p);
    return p;
  }
};

[ForceInline] FragmentC[AT_ONCE] qk(InputRows q_rows, Stage stage, int first) {
#ifdef QUANTISED
  if (has_blocks(key_format)) {
    FragmentC s[AT_ONCE];
    [ForceUnroll] for (int f = 0; f < AT_ONCE; ++f) s[f] = q_rows.times_transposed_blocks(stage.k(first + f), stage.steps(first + f));
    return s;
  }
#endif
  return q_rows.times_transposed<AT_ONCE>(stage.k(first));
}

[ForceInline] void mask_and_modify(inout FragmentC s[AT_ONCE], FragmentInfo at, FragmentC bias_words[AT_ONCE]) {
  if (general != 0) {
    const FragmentC added[AT_ONCE] = at.added<AT_ONCE>(bias_words);
    [ForceUnroll] for (int f = 0; f < AT_ONCE; ++f) s[f] = at.advanced(f).modified(s[f], added[f]).s;
  } else if (at.needs_mask) {
    at.mask<AT_ONCE>(s);
  }
}

// P = exp(S − m), and (2) O += P V.
[ForceInline] void add_pv(inout ResultRows o, inout OnlineSoftmax softmax, FragmentC s[AT_ONCE], FragmentInfo at, Stage stage, int first) {
  [ForceUnroll] for (int f = 0; f < AT_ONCE; ++f) {
    FragmentC p = softmax.probabilities(s[f]);
    if (drops != 0) p = times(times(p, at.advanced(f).dropout_mask()), FragmentC(early_dropout_scale()));
    o.add_product(rounded(p), stage.v(first + f));
  }
}

#pragma warning(push)
#pragma warning(disable : 41035)  // With no tiles, nothing reads the variables that are left unset.
void attend(ForwardTile work) {
  // The prologue loads Q, and fetches the first tile of K and V.
  const Tile tile = work.tile;
  const Head head = Head(tile.sequence, work.place.head);
  TileIterator tiles = TileIterator(tile);
  tiles.hold_sole_range(head);
  Walk walk = tiles.walk(head);
  const int first_row = tile.first + subgroup_first_row();
  Prefetch next_k;
  Prefetch next_v;
  if (!tiles.is_empty()) {
    next_k = fetch_k(head, walk.first);
#ifndef SHALLOW
    next_v = fetch_v(head, walk.first);
#endif
  }
  const InputRows q_rows = InputRows(q, query_block(params.views[BIND_Q], tile.sequence, head.number, first_row), head_columns);
  OnlineSoftmax softmax = OnlineSoftmax.empty();
  ResultRows o = ResultRows(value_columns, 1, 0);
  Stage stage = {0};
#ifdef AHEAD
  FragmentC s[kFragments];
  if (!tiles.is_empty()) {
    stage.fill(next_k, next_v);
    next_k = fetch_k(head, walk.first + BLOCK_N);
    s = qk(q_rows, stage, 0);
    stage.flip();
  }
#endif

  [loop] do {
    const Run run = walk.take_run();
    // With masks, the steps that need none have a copy of the loop to themselves, which saves a twentieth.
    int key = run.first;
    [ForceUnroll] for (int side = 0; side < 2; ++side) {
#ifndef TWO_LOOPS
      if (side == 0 && (masked == 0 || general != 0)) continue;
#endif
      const int end = side == 0 ? tiles.end_of_unmasked(run) : run.end;
      [loop] for (; key < end; key += BLOCK_N, stage.flip()) {
        const FragmentInfo at = tiles.info(head, run, key, side == 0);
        const int next = run.ahead(key + BLOCK_N);
#ifdef AHEAD
        mask_and_modify(s, at, at.fetch_biases<AT_ONCE>());
        softmax.raise_max(s, o);
        stage.fill(next_k, next_v);
        next_k = fetch_k(head, run.ahead(key + 2 * BLOCK_N));
        next_v = fetch_v(head, next);
        const FragmentC new_s[kFragments] = qk(q_rows, stage, 0);
        add_pv(o, softmax, s, at, stage, 0);
        s = new_s;
#elif STAGES == 2
        stage.fill(next_k, next_v);
        next_k = fetch_k(head, next);
        next_v = fetch_v(head, next);
        [ForceUnroll] for (int first = 0; first < kFragments; first += AT_ONCE) {
          const FragmentC bias_words[AT_ONCE] = at.advanced(first).fetch_biases<AT_ONCE>();
          FragmentC s[AT_ONCE] = qk(q_rows, stage, first);
          mask_and_modify(s, at.advanced(first), bias_words);
          softmax.raise_max(s, o);
          add_pv(o, softmax, s, at.advanced(first), stage, first);
        }
#else
        stage.store_k(next_k);
#ifdef SHALLOW
        next_v = fetch_v(head, key);
#else
        next_k = fetch_k(head, next);
#endif
        const FragmentC bias_words[AT_ONCE] = at.fetch_biases<AT_ONCE>();
        synchronize();
        FragmentC s[kFragments] = qk(q_rows, stage, 0);
#if D_PARTS > 1
        publish_part(s);
#elif defined(EARLY_MAX)
        mask_and_modify(s, at, bias_words);
        softmax.raise_max(s, o);
#endif
        stage.store_v(next_v);
#ifdef SHALLOW
        next_k = fetch_k(head, next);
#else
        next_v = fetch_v(head, next);
#endif
        synchronize();
#if D_PARTS > 1
        add_other_part(s);
#endif
#ifndef EARLY_MAX
        mask_and_modify(s, at, bias_words);
        softmax.raise_max(s, o);
#endif
        add_pv(o, softmax, s, at, stage, 0);
#endif
      }
    }
  } while (walk.has_more_runs());

  // The epilogue stores O / l, and lse = m + log l. A row past the length may have summed anything, and ends as one
  // that sees nothing.
  const HeldRows l = softmax.l.totals();
  HeldRows factors;
  EACH_HELD_ROW(i) {
    const int row = subgroup_first_row() + held_row(i);
    SoftmaxState state = {kLowest, 0};
    if (tile.first + row < work.used_rows()) state = {max(softmax.m.held[i] * deferred_scale(), kLowest), l[i]};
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
