// One group checks the varlen offsets and puts them in the table. In place of bad ones it puts offsets that give every
// row to the first sequence, so that the kernels, which find that sequence bad, make all the results NaN. For a
// mixed batch it also counts the tiles of the long sequences.
#define WRITES_TABLE
#include "shader/kernels/sequence.slang"

INPUT(BIND_CU_SEQLENS_Q, int, cu_seqlens_q);
INPUT(BIND_CU_SEQLENS_K, int, cu_seqlens_k);

// Here and below, x belongs to the queries and y to the keys.
int2 offsets_at(int index) {
  int2 offsets = {cu_seqlens_q[offset_of(params.views[BIND_CU_SEQLENS_Q], index, 0, 0)], 0};
  if (is_present(params.views[BIND_CU_SEQLENS_K])) {
    offsets.y = cu_seqlens_k[offset_of(params.views[BIND_CU_SEQLENS_K], index, 0, 0)];
  }
  return offsets;
}

void put(int index, int2 offsets) {
  set_table_word(params.attention.table.cu_seqlens_q, index, offsets.x);
  if (is_present(params.views[BIND_CU_SEQLENS_K])) {
    set_table_word(params.attention.table.cu_seqlens_k, index, offsets.y);
  }
}

int2 totals() { return {params.attention.q_len, params.attention.kv_len}; }

// Findings say what is known from some of the offsets.
struct Findings {
  int2 sums;
  int has_bad_offset;

  [mutating] void add(Findings more) {
    [ForceUnroll] for (int side = 0; side < 2; ++side) {
      sums[side] = add_to_offset_sum(sums[side], more.sums[side], totals()[side]);
    }
    has_bad_offset |= more.has_bad_offset;
  }
};

groupshared Findings shared_findings[THREADS];
groupshared int shared_tiles[THREADS];

int long_tiles_of(int batch_index, bool is_bad) {
  int rows = offsets_at(batch_index + 1).x - offsets_at(batch_index).x;
  if (is_bad) rows = batch_index == 0 ? params.attention.q_len : 0;
  return rows > params.attention.short_rows ? divide_up(rows, params.attention.long_tile_rows) : 0;
}

// Fills Table::first_tiles. Each thread takes a run of sequences.
void count_long_tiles(int thread, bool is_bad) {
  const Attention call = params.attention;
  const int run = divide_up(call.batch, THREADS);
  const Range own = {thread * run, lesser((thread + 1) * run, call.batch)};
  int tiles = 0;
  [loop] for (int index = own.lo; index < own.hi; ++index) tiles += long_tiles_of(index, is_bad);
  shared_tiles[thread] = tiles;
  synchronize();
  tiles = 0;
  for (int i = 0; i < THREADS; ++i) tiles += select(i < thread, shared_tiles[i], 0);
  if (thread == 0) set_table_word(call.table.first_tiles, 0, 0);
  [loop] for (int index = own.lo; index < own.hi; ++index) {
    tiles += long_tiles_of(index, is_bad);
    set_table_word(call.table.first_tiles, index + 1, tiles);
  }
}

[numthreads(THREADS, 1, 1)]
void main(uint thread: SV_GroupIndex) {
  const int count = params.attention.batch + 1;
  const int2 first = offsets_at(0);
  Findings found = {};
  [loop] for (int index = thread; index < count; index += THREADS) {
    const int2 offsets = offsets_at(index);
    const int2 previous = select(bool2(index == 0), int2(0), offsets_at(greater(index - 1, 0)));
    found.add({offsets, int(or(is_bad_offset(previous.x, offsets.x, totals().x),
                               is_bad_offset(previous.y, offsets.y, totals().y)))});
    put(index, offsets);
  }
  shared_findings[thread] = found;
  synchronize();

  Findings all = {};
  for (int i = 0; i < lesser(count, THREADS); ++i) all.add(shared_findings[i]);
  const bool is_bad = all.has_bad_offset != 0 || offsets_are_lengths(first.x, all.sums.x, totals().x) ||
                      offsets_are_lengths(first.y, all.sums.y, totals().y);
  if (thread == 0) set_table_word(params.attention.table.bad_offsets, 0, uint(is_bad));
  if (params.attention.table.first_tiles != kAbsent) count_long_tiles(thread, is_bad);
  if (!is_bad) return;
  [loop] for (int index = thread; index < count; index += THREADS) put(index, index == 0 ? int2(0) : totals());
}
