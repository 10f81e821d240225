// This file computes one tile of S for decode. Eight threads read a row of k together, in adjacent chunks.
#pragma once

#include "shader/kernels/decode/cache.slang"

INPUT(BIND_Q, Unit, q);

static const int kLanes = 8;
static const int kKeysAtOnce = THREADS / kLanes;
static const int kKeysHeld = BLOCK_N / kKeysAtOnce;
static const int kRunsHeld = kDecodeLoads / kKeysHeld;
static const int kStagedColumns = 1024 / BLOCK_M;

groupshared float4 staged_q[kRowVec4s * kStagedColumns];
groupshared float4 exchange[BLOCK_N * kLanes];

// Both orders keep neighbouring threads on different banks.
int query_slot(int vec4, int chunk, int element) {
  return vec4 * kStagedColumns + element * (kStagedColumns / k_width()) + chunk;
}
int product_slot(int key, int lane) { return key * kLanes + ((lane + key) & (kLanes - 1)); }

void stage_queries(Split split, int first_column) {
  const View view = params.views[BIND_Q];
  const int vec4 = thread / (kStagedColumns / kVec4);
  const int column = thread % (kStagedColumns / kVec4) * kVec4;
  if (vec4 >= kRowVec4s || first_column + column >= view.columns) return;
  const int4 queries = min(queries_of(vec4), split.sequence.band.rows - 1);
  const int4 heads = heads_of(vec4);
  float4 loaded[kVec4];
  [ForceUnroll] for (int i = 0; i < kVec4; ++i) {
    loaded[i] =
        load_vec4(q, view.format, row_offset(view, split.sequence, heads[i], queries[i]) + first_column + column);
  }
  [ForceUnroll] for (int j = 0; j < kVec4; ++j) {
    staged_q[query_slot(vec4, column / k_width(), column % k_width() + j)] =
        float4(loaded[0][j], loaded[1][j], loaded[2][j], loaded[3][j]);
  }
}

// This is a thread's part of one tile of K, from column `first` on. `starts` is the tile's half of key_starts.
struct FetchedK {
  Fetched chunks[kRunsHeld][kKeysHeld];

  __init(int starts, int first) {
    chunks = {};
    const int chunk = first / k_width() + thread % kLanes;
    [ForceUnroll] for (int i = 0; i < kKeysHeld; ++i) {
      const uint start = key_starts[starts + thread / kLanes + i * kKeysAtOnce].x;
      [ForceUnroll] for (int run = 0; run < kRunsHeld; ++run) {
        if ((chunk + run * kLanes) * k_width() < k_columns()) {
          chunks[run][i] = fetch_chunk(k, params.views[BIND_K], key_format, start, chunk + run * kLanes);
        }
      }
    }
  }
};

struct PartialQk {
  float4 sums[kRowVec4s][kKeysHeld];  // These sums cover only the thread's own columns.

  __init(Split split, int starts, bool is_first_tile) {
    sums = {};
    const int columns = k_columns();
    [loop] for (int first = 0; first < columns; first += kRunsHeld * kLanes * k_width()) {
      const int chunk = first / k_width() + thread % kLanes;
      const FetchedK keys = FetchedK(starts, first);
      if (first % kStagedColumns == 0 && (is_first_tile || columns > kStagedColumns)) {
        synchronize();
        stage_queries(split, first);
        synchronize();
      }
      const int staged = chunk & (kStagedColumns / k_width() - 1);
      [ForceUnroll] for (int run = 0; run < kRunsHeld; ++run) {
        if ((chunk + run * kLanes) * k_width() < columns) add(keys.chunks[run], staged + run * kLanes);
      }
    }
  }

  [mutating] void add(Fetched chunks[kKeysHeld], int staged) {
    if (!is_quantised(key_format)) {
      add_products(sums, chunks, staged);
      return;
    }
    float4 with_codes[kRowVec4s][kKeysHeld] = {};
    add_products(with_codes, chunks, staged);
    [ForceUnroll] for (int i = 0; i < kKeysHeld; ++i) {
      [ForceUnroll] for (int vec4 = 0; vec4 < kRowVec4s; ++vec4) {
        sums[vec4][i] = fma(with_codes[vec4][i], float4(step_of(chunks[i], key_format)), sums[vec4][i]);
      }
    }
  }

  static void add_products(inout float4 to[kRowVec4s][kKeysHeld], Fetched chunks[kKeysHeld], int staged) {
    [ForceUnroll] for (int element = 0; element < kVec8; ++element) {
      if (element < k_width()) {
        [ForceUnroll] for (int vec4 = 0; vec4 < kRowVec4s; ++vec4) {
          const float4 query = staged_q[query_slot(vec4, staged, element)];
          [ForceUnroll] for (int i = 0; i < kKeysHeld; ++i) {
            to[vec4][i] = fma(query, float4(element_of(chunks[i], key_format, element)), to[vec4][i]);
          }
        }
      }
    }
  }

  // Gives thread vec4 * BLOCK_N + key the whole products of that vec4 of rows with that key.
  float4 gathered() {
    float4 whole = 0;
    [ForceUnroll] for (int vec4 = 0; vec4 < kRowVec4s; ++vec4) {
      if (vec4 > 0) synchronize();
      [ForceUnroll] for (int i = 0; i < kKeysHeld; ++i) {
        exchange[product_slot(thread / kLanes + i * kKeysAtOnce, thread % kLanes)] = sums[vec4][i];
      }
      synchronize();
      if (thread / BLOCK_N == vec4) {
        [ForceUnroll] for (int lane = 0; lane < kLanes; ++lane) whole += exchange[product_slot(thread % BLOCK_N, lane)];
      }
    }
    return whole;
  }
};

groupshared float4 scores[kRowVec4s * BLOCK_N];
groupshared uint dropped[kRowVec4s * BLOCK_N];  // Each of the four rows has a bit.

// Returns the biases of four rows for one key, with -inf where a mask hides it.
float4 masked_biases(Sequence sequence, int4 heads, int4 queries, int key) {
  float4 biases = biases_of(sequence.batch_index, heads, queries, int4(key));
  if (has_dense_mask()) {
    const uint4 offsets = pair_offsets(mask_view(), sequence.batch_index, heads, queries, int4(key));
    uint4 words;
    [ForceUnroll] for (int i = 0; i < kVec4; ++i) words[i] = mask_word(offsets[i] / 4);
    biases = select(((words >> (offsets % 4 * 8)) & 0xffU) == 0, float4(params.minus_infinity), biases);
  }
  if (masked == 0) return biases;
  [ForceUnroll] for (int i = 0; i < kVec4; ++i) {
    const uint bits = sparse_bits(sequence, heads[i], lesser(queries[i], sequence.band.rows - 1), key);
    biases[i] = select((bits & 1) == 0, params.minus_infinity, biases[i]);
  }
  return biases;
}

void publish_scores(Split split, int key, float4 products, bool is_partial) {
  const int4 queries = queries_of(thread / BLOCK_N);
  float4 s = products * params.attention.score_factor;
  if (general != 0) {
    const int4 heads = heads_of(thread / BLOCK_N);
    float4 biases = 0;
    if (is_partial) biases = masked_biases(split.sequence, heads, queries, key);
    uint bits = 0;
    [ForceUnroll] for (int i = 0; i < kVec4; ++i) {
      const Head head = Head(split.sequence, heads[i]);
      const float added = head.completed(biases[i], queries[i], key);
      s[i] = head.score(products[i] * head.score_factor, added, queries[i], key).value;
      if (has_dropout() && !head.keeps(queries[i], key)) bits |= 1U << i;
    }
    dropped[thread] = bits;
  } else {
    [ForceUnroll] for (int i = 0; i < kVec4; ++i) {
      s[i] = select(sees(split.sequence.band, queries[i], key), s[i], params.minus_infinity);
    }
  }
  scores[thread] = s;
}
