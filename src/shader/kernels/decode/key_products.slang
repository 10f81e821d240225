// The scores of one step. Eight threads share a row of k, so that together they read 128 adjacent bytes.
#pragma once

#include "shader/kernels/decode/cache.slang"

INPUT(BIND_Q, uint4, q);

static const int kLanes = 8;
static const int kKeysAtOnce = THREADS / kLanes;
static const int kKeysHeld = STEP / kKeysAtOnce;
static const int kRunsHeld = kPieces / kKeysHeld;
static const int kStagedColumns = 1024 / LINES;

groupshared float4 queries[kQuads * kStagedColumns];
groupshared float4 exchange[STEP * kLanes];

// Both orders keep neighbouring threads on different banks.
int query_slot(int quad, int piece, int element) {
  return quad * kStagedColumns + element * (kStagedColumns / piece_width()) + piece;
}
int product_slot(int key, int lane) { return key * kLanes + ((lane + key) & (kLanes - 1)); }

void stage_queries(Task task, int first_column) {
  const View view = params.views[BIND_Q];
  const int quad = thread / (kStagedColumns / kQuad);
  const int column = thread % (kStagedColumns / kQuad) * kQuad;
  if (quad >= kQuads || first_column + column >= view.columns) return;
  const int4 rows = min(rows_of(quad), task.sequence.band.rows - 1);
  const int4 heads = heads_of(quad);
  float4 lines[kQuad];
  [ForceUnroll] for (int i = 0; i < kQuad; ++i) {
    lines[i] = load_quad(q, view.format, row_offset(view, task.sequence, heads[i], rows[i]) + first_column + column);
  }
  [ForceUnroll] for (int j = 0; j < kQuad; ++j) {
    queries[query_slot(quad, column / piece_width(), column % piece_width() + j)] =
        float4(lines[0][j], lines[1][j], lines[2][j], lines[3][j]);
  }
}

struct KeyProducts {
  float4 sums[kQuads][kKeysHeld];  // over the thread's own columns

  // `starts` is the step's half of key_starts.
  __init(Task task, int starts, bool is_first_step) {
    sums = {};
    const int columns = params.views[BIND_K].columns;
    [loop] for (int first = 0; first < columns; first += kRunsHeld * kLanes * piece_width()) {
      const int piece = first / piece_width() + thread % kLanes;
      uint4 pieces[kRunsHeld][kKeysHeld] = {};
      [ForceUnroll] for (int i = 0; i < kKeysHeld; ++i) {
        const uint start = key_starts[starts + thread / kLanes + i * kKeysAtOnce].x;
        [ForceUnroll] for (int run = 0; run < kRunsHeld; ++run) {
          if ((piece + run * kLanes) * piece_width() < columns) {
            pieces[run][i] = fetch_piece(k, params.views[BIND_K], start, piece + run * kLanes);
          }
        }
      }
      if (first % kStagedColumns == 0 && (is_first_step || columns > kStagedColumns)) {
        synchronize();
        stage_queries(task, first);
        synchronize();
      }
      const int staged = piece & (kStagedColumns / piece_width() - 1);
      [ForceUnroll] for (int run = 0; run < kRunsHeld; ++run) {
        if ((piece + run * kLanes) * piece_width() < columns) add(pieces[run], staged + run * kLanes);
      }
    }
  }

  [mutating] void add(uint4 pieces[kKeysHeld], int staged) {
    [ForceUnroll] for (int element = 0; element < kOctet; ++element) {
      if (element < piece_width()) {
        [ForceUnroll] for (int quad = 0; quad < kQuads; ++quad) {
          const float4 query = queries[query_slot(quad, staged, element)];
          [ForceUnroll] for (int i = 0; i < kKeysHeld; ++i) {
            sums[quad][i] = fma(query, float4(element_of(pieces[i], element)), sums[quad][i]);
          }
        }
      }
    }
  }

  // Thread quad * STEP + key gets the whole products of that quad of lines with that key.
  float4 gathered() {
    float4 whole = 0;
    [ForceUnroll] for (int quad = 0; quad < kQuads; ++quad) {
      if (quad > 0) synchronize();
      [ForceUnroll] for (int i = 0; i < kKeysHeld; ++i) {
        exchange[product_slot(thread / kLanes + i * kKeysAtOnce, thread % kLanes)] = sums[quad][i];
      }
      synchronize();
      if (thread / STEP == quad) {
        [ForceUnroll] for (int lane = 0; lane < kLanes; ++lane) whole += exchange[product_slot(thread % STEP, lane)];
      }
    }
    return whole;
  }
};

groupshared float4 scores[kQuads * STEP];
groupshared uint dropped[kQuads * STEP];  // a bit for each line

void share_scores(Task task, int key, float4 products) {
  const int4 rows = rows_of(thread / STEP);
  float4 values = products * params.attention.score_factor;
  if (general != 0) {
    const int4 heads = heads_of(thread / STEP);
    const float4 biases = biases_of(task.sequence.entry, heads, rows, int4(key));
    uint bits = 0;
    [ForceUnroll] for (int i = 0; i < kQuad; ++i) {
      const Head head = Head(task.sequence, heads[i]);
      values[i] = head.score(values[i], biases[i], rows[i], key).value;
      if (has_dropout() && !head.keeps(rows[i], key)) bits |= 1U << i;
    }
    dropped[thread] = bits;
  } else {
    [ForceUnroll] for (int i = 0; i < kQuad; ++i) {
      values[i] = select(sees(task.sequence.band, rows[i], key), values[i], params.minus_infinity);
    }
  }
  scores[thread] = values;
}
