// This is the first half of split-KV decoding: a group takes BLOCK_M rows of packed GQA through one split of the keys,
// and reads its K and V once. The grid's axes are the batch, the KV heads, the tiles of rows and the splits. It needs
// under 16 KiB of shared memory and no subgroup operations.
#include "shader/kernels/decode/scores.slang"

OUTPUT(BIND_RESULT, float4, partials);

// A team of threads reads one row of v together. Each team has its own keys and its own online softmax, so a tile needs
// no reduction over the group.
int team() { return thread >> params.decode.team_size_log2; }
int teams() { return THREADS >> params.decode.team_size_log2; }
int lanes() { return 1 << params.decode.team_size_log2; }
int lane() { return thread & (lanes() - 1); }
bool has_columns() { return lane() * v_width() < v_columns(); }

struct FetchedV {
  Fetched chunks[kDecodeLoads];

  __init(int starts) {
    chunks = {};
    if (has_columns()) {
      [ForceUnroll] for (int i = 0; i < kDecodeLoads; ++i) {
        const uint start = key_starts[starts + team() + i * teams()].y;
        chunks[i] = fetch_chunk(v, params.views[BIND_V], value_format, start, lane());
      }
    }
  }
};

// This is the online softmax of four rows over a team's keys, with the thread's columns of O.
struct TeamSoftmax {
  float4 m;
  float4 l;
  float4 o[kVec8];

  [mutating] void raise_max(float4 new_m) {
    const float4 rescale = exp(m - new_m);
    m = new_m;
    l *= rescale;
    [ForceUnroll] for (int j = 0; j < kVec8; ++j) o[j] *= rescale;
  }

  [mutating] void add(FetchedV values, int first_score) {
    float4 s[kDecodeLoads];
    float4 new_m = m;
    [ForceUnroll] for (int i = 0; i < kDecodeLoads; ++i) {
      s[i] = scores[first_score + team() + i * teams()];
      new_m = max(new_m, s[i]);
    }
    raise_max(new_m);
    [ForceUnroll] for (int i = 0; i < kDecodeLoads; ++i) {
      float4 p = exp(s[i] - m);
      l += p;
      if (has_dropout()) {
        p = select((dropped[first_score + team() + i * teams()] & uint4(1, 2, 4, 8)) == 0, p, float4(0));
      }
      if (is_quantised(value_format)) p *= step_of(values.chunks[i], value_format);
      [ForceUnroll] for (int j = 0; j < kVec8; ++j) {
        if (j < v_width()) o[j] = fma(p, float4(element_of(values.chunks[i], value_format, j)), o[j]);
      }
    }
  }

  // Gives every team the running max and the running sum of all the teams.
  [mutating] void merge_teams() {
    synchronize();
    if (lane() == 0) {
      scores[2 * team()] = m;
      scores[2 * team() + 1] = l;
    }
    synchronize();
    float4 new_m = m;
    [loop] for (int peer = 0; peer < teams(); ++peer) new_m = max(new_m, scores[2 * peer]);
    raise_max(new_m);
    l = 0;
    [loop] for (int peer = 0; peer < teams(); ++peer) l += scores[2 * peer + 1] * exp(scores[2 * peer] - new_m);
  }
};

void store_partials(Split split, int number, int vec4, inout TeamSoftmax softmax) {
  softmax.merge_teams();
  [ForceUnroll] for (int side = 0; side < 2; ++side) {
    if (kVec4 * side >= v_width()) break;
    if (side > 0) synchronize();
    [ForceUnroll] for (int i = 0; i < kVec4; ++i) {
      exchange[i * THREADS + thread] = float4(softmax.o[kVec4 * side][i], softmax.o[kVec4 * side + 1][i],
                                              softmax.o[kVec4 * side + 2][i], softmax.o[kVec4 * side + 3][i]);
    }
    synchronize();
    [loop] for (int i = team(); i < kVec4; i += teams()) {
      const int query = row_queries[kVec4 * vec4 + i];
      if (!has_columns() || query >= split.sequence.band.rows) break;
      float4 total = 0;
      [loop] for (int peer = lane(); peer < THREADS; peer += lanes()) total += exchange[i * THREADS + peer];
      const uint partial =
          partial_offset(params.views[BIND_RESULT], split.sequence, row_heads[kVec4 * vec4 + i], query, number);
      partials[partial + 1 + lane() * v_width() / kVec4 + side] = total;
      if (side == 0 && lane() == 0) partials[partial] = float4(picked(softmax.m, i), picked(softmax.l, i), 0, 0);
    }
  }
}

void attend(Split split, int number) {
  split.publish_rows();
  const bool finds_keys = thread >= THREADS - BLOCK_N;
  Walk walk = split.walk();
  const int first_key = walk.first;
  if (finds_keys) key_starts[thread % BLOCK_N] = split.starts_of(first_key + thread % BLOCK_N);
  synchronize();
  TeamSoftmax softmax[kRowVec4s] = {};
  [ForceUnroll] for (int vec4 = 0; vec4 < kRowVec4s; ++vec4) softmax[vec4].m = kLowest;

  [loop] for (int starts = 0; !walk.is_done(); starts ^= BLOCK_N) {
    const int key = walk.first;
    const bool is_partial = walk.is_partial;
    walk.advance();
    uint2 next_starts = 0;
    if (finds_keys) next_starts = split.starts_of(walk.first + thread % BLOCK_N);
    // (1) S = Q Kᵀ
    const PartialQk partial = PartialQk(split, starts, key == first_key);
    FetchedV values = FetchedV(starts);  // V is on its way while S is finished.
    const float4 products = partial.gathered();
    if (finds_keys) key_starts[BLOCK_N - starts + thread % BLOCK_N] = next_starts;
    if (thread < kRowVec4s * BLOCK_N) {
      publish_scores(split, split.key_at(key + thread % BLOCK_N), products, is_partial);
    }
    synchronize();
    // P = exp(S − m), and (2) O += P V.
    [loop] for (int first = 0; first < BLOCK_N; first += kDecodeLoads * teams()) {
      if (first > 0) values = FetchedV(starts + first);
      [ForceUnroll] for (int vec4 = 0; vec4 < kRowVec4s; ++vec4) softmax[vec4].add(values, vec4 * BLOCK_N + first);
    }
  }
  [ForceUnroll] for (int vec4 = 0; vec4 < kRowVec4s; ++vec4) store_partials(split, number, vec4, softmax[vec4]);
}

// With key_indices, the grid has this many heads for each KV head, which are the tiles of one query's heads.
uint tiles_per_query() {
  if (lists_keys == 0) return 1;
  return divide_up(params.attention.group_size, BLOCK_M);
}

// The tile's first row counts the rows of packed GQA.
Tile first_tile_at(Index place) {
  const int group_size = params.attention.group_size;
  if (mixed_batch != 0) return short_tile_at(place.batch, 0);
  if (lists_keys == 0) return row_tile_at(place, BLOCK_M, group_size);
  const Tile query = row_tile_at(place, 1);
  return {query.sequence, query.first * group_size + int(place.head % tiles_per_query()) * BLOCK_M};
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  thread = index & (THREADS - 1);
  const Index place = place_of(group);
  const Tile tile = first_tile_at(place);
  const SplitKv all = SplitKv(tile.sequence.band);
  const int rows = tile.sequence.band.rows * params.attention.group_size;
  if (place.column >= all.count() || tile.first >= rows) return;
  // In a mixed batch, a group takes all its sequence's tiles in turn, so that none is launched for absent rows.
  [loop] for (int first = tile.first;; first += BLOCK_M) {
    attend({tile.sequence, int(place.head / tiles_per_query()), all.keys_of(place.column), first}, place.column);
    if (mixed_batch == 0 || first + BLOCK_M >= rows) return;
    synchronize();
  }
}
