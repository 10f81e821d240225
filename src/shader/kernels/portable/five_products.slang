// This kernel takes all five products of backward in f32 arithmetic, for one round; see sums.slang. The grid's axes are
// the batch, the KV heads, the tiles of keys and the parts. Every sum has a fixed order, so the bits repeat.
#define TRANSPOSED
#include "shader/kernels/portable/score_gradients.slang"
#include "shader/kernels/portable/sums.slang"

OUTPUT(BIND_RESULT, float4, sums);

Rows rows_at(Index place, int first, int count) {
  return Rows(params.views[BIND_RESULT], place.batch, place.head, first, count);
}

// Past the ends this reads the spare row, which saves a branch.
float4 load(Rows rows, int row, int column) {
  return sums[select(rows.holds(row, column), rows.offset(row, column), rows.spare)];
}

// These two carry dk or dv from one round to the next.
ResultTile load_tile(Rows rows) {
  ResultTile tile = {};
  if (round_number() == 0) return tile;
  [ForceUnroll] for (int row = 0; row < 8; ++row) {
    [ForceUnroll] for (int side = 0; side < 2; ++side) {
      const float4 values = load(rows, thread_row() + row * kThreadRows, result_column(side, thread_column()));
      [ForceUnroll] for (int j = 0; j < 4; ++j) tile.at[4 * side + j][row / 4][row % 4] = values[j];
    }
  }
  return tile;
}

void store(Rows rows, int row, int column, float4 values) {
  if (rows.holds(row, column)) sums[rows.offset(row, column)] = values;
}

void store_tile(Rows rows, ResultTile tile) {
  [ForceUnroll] for (int row = 0; row < 8; ++row) {
    [ForceUnroll] for (int side = 0; side < 2; ++side) {
      float4 values;
      [ForceUnroll] for (int j = 0; j < 4; ++j) values[j] = tile.at[4 * side + j][row / 4][row % 4];
      store(rows, thread_row() + row * kThreadRows, result_column(side, thread_column()), values);
    }
  }
}

// Of a step's dQ, a thread holds the vec4 at this column for each of its four queries.
int dq_column() { return result_column(uint(thread_row()) / kThreadColumns, uint(thread_row()) % kThreadColumns); }

void add_layer_to_dq(inout float4 total[kHeld], uint layer) {
  [ForceUnroll] for (int depth = 0; depth < 4; ++depth) {
    [ForceUnroll] for (int side = 0; side < 2; ++side) {
      const float4 key = layers[layer].a[depth].at[side][thread_row()];
      const float4 queries = layers[layer].b[depth].at[side][thread_column()];
      [ForceUnroll] for (int j = 0; j < kHeld; ++j) total[j] = fma(key, float4(queries[j]), total[j]);
    }
  }
}

// Adds dS K to the step's rows of dq. The stage takes twice kDepth keys, with K as its A and dSᵀ as its B.
void add_to_dq(Rows dq, TileInfo at, ScoreTile ds) {
  static_assert(kThreadRows == kDepth && kHeld == 4, "the rows of K and dSᵀ fill the lines of the stage");
  float4 total[kHeld];
  [ForceUnroll] for (int j = 0; j < kHeld; ++j) total[j] = load(dq, at.first_column + held_column(j), dq_column());
  const Block block = at.k_rows();
  const int keys = lesser(block.rows, BLOCK_M);
  NnLoader loaders[2] = {};
  [ForceUnroll] for (int side = 0; side < 2; ++side) loaders[side].fetch(k, block, side * kDepth, 0);
  [loop] for (int first = 0; first < keys; first += 2 * kDepth) {
    synchronize();
    [ForceUnroll] for (int side = 0; side < 2; ++side) {
      float4 queries;
      [ForceUnroll] for (int j = 0; j < kHeld; ++j) {
        const float4 held = {ds.at[j][0][side], ds.at[j][0][2 + side], ds.at[j][1][side], ds.at[j][1][2 + side]};
        queries[j] = picked(held, uint(first) / (2 * kDepth));
      }
      set_b(thread_row(), side, thread_column(), queries);
      [ForceUnroll] for (int i = 0; i < 2; ++i) {
        set_a(NnLoader.depth(0), side, i * kThreadColumns + NnLoader.column(), loaders[side].decoded(block, 0, i));
      }
    }
    synchronize();
    [ForceUnroll] for (int side = 0; side < 2; ++side) loaders[side].fetch(k, block, first + (2 + side) * kDepth, 0);
    [ForceUnroll] for (int layer = 0; layer < kDepth / 4; ++layer) add_layer_to_dq(total, layer);
  }
  [ForceUnroll] for (int j = 0; j < kHeld; ++j) store(dq, at.first_column + held_column(j), dq_column(), total[j]);
}

// Returns the queries that a group takes in this round.
Range chunk_of(Index place) {
  const int steps = divide_up(params.attention.q_len, BLOCK_N);
  const int size = divide_up(steps, part_count() * round_count()) * BLOCK_N;
  const int number = place.column * round_count() + (place.row / slot_count() + round_number()) % round_count();
  return {number * size, lesser((number + 1) * size, params.attention.q_len)};
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  thread = index & (THREADS - 1);
  const Index place = balanced_place_of(group);
  const Tile tile = {sequence_of(place.batch), int(place.row * BLOCK_M)};
  const Range chunk = chunk_of(place);
  const int slot = place.row % slot_count();
  // The first round reaches each row of each slot once. Each element is cleared by the thread that then adds to it.
  [loop] for (int member = 0; member < select(round_number() == 0, params.attention.group_size, 0); ++member) {
    const Rows dq = rows_at(place, first_dq_row(member, slot), params.attention.q_len);
    [loop] for (int row = chunk.lo + thread_column(); row < chunk.hi; row += kThreadColumns) {
      store(dq, row, dq_column(), 0);
    }
  }
  const int4 span = span_of(tile);
  const int2 steps = {greater(span.x, chunk.lo), lesser(span.y, chunk.hi)};
  if (span.z == 0 || (steps.x >= steps.y && round_number() != 0)) return;

  const int keys = params.attention.kv_len - tile.first;
  const Rows dk_rows = rows_at(place, first_dk_row(place.column) + tile.first, keys);
  const Rows dv_rows = rows_at(place, first_dv_row(place.column) + tile.first, keys);
  ResultTile dk = load_tile(dk_rows);
  ResultTile dv = load_tile(dv_rows);
  [loop] for (int member = 0; member < params.attention.group_size; ++member) {
    const Head head = Head(tile.sequence, place.head * params.attention.group_size + member);
    [loop] for (Walk walk = walk_of(tile, head, steps); !walk.is_done(); walk.advance()) {
      const TileInfo at = tile_info(tile, head, walk);
      // (1) Sᵀ = K Qᵀ and (2) dPᵀ = V dOᵀ give Pᵀ and dSᵀ.
      const TileGradients gradients = gradients_of(at, params.views[BIND_V].columns, true);
      // (3) dV += Pᵀ dO
      gemm_nn(dv, gradients.p, d_out, at.query_rows(params.views[BIND_D_OUT]), 0);
      // (4) dK += dSᵀ Q
      gemm_nn(dk, gradients.ds, q, at.query_rows(params.views[BIND_Q]), 0);
      // (5) dQ += dS K
      add_to_dq(rows_at(place, first_dq_row(member, slot), params.attention.q_len), at, gradients.ds);
    }
  }
  store_tile(dk_rows, dk);
  store_tile(dv_rows, dv);
}
