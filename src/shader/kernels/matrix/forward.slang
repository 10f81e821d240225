// This is FlashAttention's forward pass on subgroup matrices. The grid's axes are the batch, the heads and the tiles of
// queries. Each subgroup keeps its rows of Q and O in registers, while K and V pass through shared memory.
#include "shader/kernels/bad_sequence.slang"
#include "shader/kernels/matrix/stages.slang"

OUTPUT(BIND_LSE, uint, lse);
OUTPUT(BIND_RESULT, uint, result);

// Reducing a row goes through shared memory, so the running max is raised only when some P would pass this power of 2.
static const float kHeadroom = 8;
// One raise is enough. This bound ends the loop on a device that makes something else of an infinity or a NaN.
static const int kMostRaises = 64;

[ForceInline] FragmentC larger(FragmentC a, FragmentC b) {
  EACH_ELEMENT(e) a[e] = max(a[e], b[e]);
  return a;
}

[ForceInline] bool any_exceeds(FragmentC distances, float bits) {
  float largest = kLowest;
  EACH_ELEMENT(e) largest = max(largest, distances[e]);
  return WaveActiveAnyTrue(largest * (deferred_scale() * kLog2E) > bits);
}

[ForceInline] FragmentC exponentials(FragmentC distances) {
  EACH_ELEMENT(e) distances[e] = scaled_exp(distances[e]);
  return distances;
}

struct OnlineSoftmax {
  float lane_m;  // Lane r has the running max of row r, which is never -inf.
  FragmentC m;   // Every column holds the same running max.
  FragmentC l;   // Each column has a running sum of its own.

  // Raises the running max if S calls for it, and rescales l and O to match.
  [ForceInline] [mutating] void raise_max(FragmentC s[kFragments], inout ResultRows o) {
    FragmentC largest = s[0];
    [ForceUnroll] for (int f = 0; f < kFragments; ++f) largest = larger(largest, s[f]);
    // This loop runs once at most. Round an `if`, NVIDIA's compiler would copy all the accumulators for every tile.
    [loop] for (int raises = 0; and(raises < kMostRaises, any_exceeds(minus(largest, m), kHeadroom)); ++raises) {
      const float new_m = max(lane_m, row_max(largest));
      const FragmentC rescale = broadcast_rows(scaled_exp(lane_m - new_m));
      lane_m = new_m;
      m = broadcast_rows(new_m);
      l = times(l, rescale);
      [ForceUnroll] for (int f = 0; f < BLOCK_D / MMA_N; ++f) o.fragments[f] = times(o.fragments[f], rescale);
    }
  }

  // Returns P = exp(S − m), and adds it to l.
  [ForceInline] [mutating] FragmentC probabilities(FragmentC s) {
    const FragmentC p = exponentials(minus(s, m));
    l = plus(l, p);
    return p;
  }
};

[ForceInline] FragmentC[kFragments] qk(InputRows q_rows, Stage stage) {
  FragmentC s[kFragments];
  [ForceUnroll] for (int f = 0; f < kFragments; ++f) {
    if (has_blocks(key_format)) {
      s[f] = q_rows.times_transposed_blocks(stage.k(f), stage.steps(f));
    } else {
      s[f] = q_rows.times_transposed(stage.k(f));
    }
  }
  return s;
}

[ForceInline] void mask_and_modify(inout FragmentC s[kFragments], FragmentInfo at) {
  if (general != 0) {
    [ForceUnroll] for (int f = 0; f < kFragments; ++f) s[f] = at.advanced(f).modified(s[f]).s;
  } else if (at.needs_mask) {
    at.mask<kFragments>(s);
  }
}

// In the plain kernels K runs one tile ahead of V, so that the next tile's Q Kᵀ overlaps this tile's exponentials with
// no branch between them. The general kernels have no registers left for that.
bool looks_ahead() { return general == 0; }

#pragma warning(push)
#pragma warning(disable : 41035)  // With no tiles, nothing reads the variables that are left unset.
void attend(Index place, Tile tile) {
  // The prologue loads Q, and fetches the first tile of K and V.
  const Head head = Head(tile.sequence, place.head);
  TileIterator tiles = TileIterator(tile);
  tiles.hold_sole_range(head);
  Walk walk = tiles.walk(head);
  const int first_row = tile.first + subgroup_first_row();
  Prefetch next_k;
  Prefetch next_v;
  if (!tiles.is_empty()) {
    next_k = fetch_k(head, walk.first);
    next_v = fetch_v(head, walk.first);
  }
  const InputRows q_rows = InputRows(q, query_block(params.views[BIND_Q], tile.sequence, place.head, first_row));
  OnlineSoftmax softmax = {kLowest, FragmentC(kLowest), FragmentC(0.0F)};
  ResultRows o = ResultRows(place);
  Stage stage = {0};
  FragmentC s[kFragments];
  if (looks_ahead() && !tiles.is_empty()) {
    stage.fill(next_k, next_v);
    next_k = fetch_k(head, walk.first + BLOCK_N);
    s = qk(q_rows, stage);
    stage.flip();
  }

  [loop] do {
    const Run run = walk.take_run();
    // K's second tile was fetched before it was known that a gap comes after the first.
    if (looks_ahead() && run.gap != 0 && run.end == run.first + BLOCK_N) next_k = fetch_k(head, run.ahead(run.end));
    // With masks, the steps that need none have a copy of the loop to themselves, which saves a twentieth.
    int key = run.first;
    [ForceUnroll] for (int side = 0; side < 2; ++side) {
      if (side == 0 && (masked == 0 || general != 0)) continue;
      const int end = side == 0 ? tiles.end_of_unmasked(run) : run.end;
      [loop] for (; key < end; key += BLOCK_N, stage.flip()) {
        const FragmentInfo at = tiles.info(head, run, key, side == 0);
        if (looks_ahead()) {
          mask_and_modify(s, at);
          softmax.raise_max(s, o);
        }
        stage.fill(next_k, next_v);
        next_k = fetch_k(head, run.ahead(key + (looks_ahead() ? 2 : 1) * BLOCK_N));
        next_v = fetch_v(head, run.ahead(key + BLOCK_N));

        // (1) S = Q Kᵀ, for the next tile if the kernel looks ahead.
        FragmentC new_s[kFragments] = qk(q_rows, stage);
        if (!looks_ahead()) {
          mask_and_modify(new_s, at);
          softmax.raise_max(new_s, o);
          s = new_s;
        }

        // P = exp(S − m)
        FragmentC p[kFragments];
        [ForceUnroll] for (int f = 0; f < kFragments; ++f) p[f] = softmax.probabilities(s[f]);
        if (has_dropout()) {
          [ForceUnroll] for (int f = 0; f < kFragments; ++f) {
            p[f] = times(times(p[f], at.advanced(f).dropout_mask()), FragmentC(early_dropout_scale()));
          }
        }

        // (2) O += P V
        const FragmentA rounded_p[kFragments] = rounded(p);
        [ForceUnroll] for (int f = 0; f < kFragments; ++f) o.add_product(rounded_p[f], stage.v(f));
        s = new_s;
      }
    }
  } while (walk.has_more_runs());

  // The epilogue stores O / l, and lse = m + log l.
  const int row = first_row + lane();
  const bool is_used = row < tile.sequence.band.rows;
  const float l = row_sum(softmax.l);
  const SoftmaxResult end = finish_matrix_row(softmax.lane_m * deferred_scale(), l, is_used, place.head);
  const float factor = end.factor * (kQuantised ? v_scale_of(tile.sequence, place.head) : 1);
  o.store(result, result_block(params.views[BIND_RESULT], tile, place.head, tile.sequence.rows), factor);
  if (is_present(params.views[BIND_LSE]) && place.column == 0 && lane() < MMA_M &&
      row < length_of(tile.sequence.rows)) {
    lse[row_offset(params.views[BIND_LSE], tile.sequence, place.head, row)] = asuint(end.lse);
  }
}
#pragma warning(pop)

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  const Index place = place_of_rows(group);
  const Tile tile = forward_tile_at(place, BLOCK_M);
  if (tile.first >= length_of(tile.sequence.rows)) return;
  if (tile.sequence.is_bad) {
    fill_out_lse_with_nan(result, lse, tile, place, index);
    return;
  }
  discover_layouts();
  FOR_KNOWN_LAYOUTS(attend(place, tile))
}
