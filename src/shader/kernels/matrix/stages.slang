// All the subgroups of a group read their B operands from a stage in shared memory. A stage holds BLOCK_N rows of K and
// V, or with kTransposed of Q and dO. The next rows are fetched into registers during the arithmetic on these.
#pragma once

#include "shader/kernels/matrix/steps.slang"

INPUT(BIND_Q, Unit, q);
INPUT(BIND_K, Unit, k);
INPUT(BIND_V, Unit, v);

// Gives a quantised vec8 of k or v as Elements. Of a block of k it gives the codes, since its values may have too many bits.
uint4 decoded_vec8(Fetched vec8, uint format, bool is_k) {
  uint4 pairs;
  [ForceUnroll] for (int side = 0; side < 2; ++side) {
    float4 values = codes_of(vec8, format, side);
    if (format == kE4m3 || !is_k) values *= step_of(vec8, format);
    if (format != kE4m3 && !is_k) {
      [ForceUnroll] for (int i = 0; i < kVec4; ++i) values[i] = ready_to_convert(values[i]);
    }
    pairs[2 * side] = converted_pair(values.xy);
    pairs[2 * side + 1] = converted_pair(values.zw);
  }
  return pairs;
}

// NVIDIA's compiler would put off an ordinary load until just before its use, which undoes the prefetch.
[ForceInline] uint4 fetch_chunk_now(Input<Unit> buffer, uint number) {
#if defined(NVIDIA) && !defined(QUANTISED)
#pragma warning(disable : 29116)  // It warns of pointer types, whose layout is no concern for a vector.
  return spirv_asm {
    %pointer = OpTypePointer StorageBuffer $$uint4;
    %chunk:%pointer = OpAccessChain $buffer $(0) $number;
    result:$$uint4 = OpLoad %chunk Volatile
  };
#else
  return chunk_at(buffer, number);
#endif
}

// A Source is all the rows of one head of an input, of which a thread fetches the same vec8 each time.
struct Source {
  Block block;
  int columns;
  uint first_chunk;  // That vec8 begins here in row 0.

  __init(Block rows, int staged_columns) {
    block = rows;
    columns = staged_columns;
    // A compiler would otherwise work this out again in every step.
    first_chunk = WaveReadLaneAt((rows.origin + lesser(column(), rows.columns - kVec8)) / (kVec8 / kVec8Chunks), lane());
  }

  int column() { return Prefetch.vec8(columns) * kVec8; }

  Vec8 nearest_vec8(Input<Unit> buffer, int row) {
    if (unaligned_kv != 0) {
      if (block.is_unaligned()) return gathered_vec8(buffer, block.nearest_row(row));
    }
#ifdef QUANTISED
    if (is_quantised(block.format)) return {block.nearest_codes(buffer, row, column(), kVec8)};
#endif
    Vec8 vec8;
    const uint chunk = first_chunk + chunks_before(block.nearest_row(row));
    [ForceUnroll] for (int i = 0; i < kVec8Chunks; ++i) vec8[i] = {fetch_chunk_now(buffer, chunk + i), 0};
    return vec8;
  }

  Vec8 gathered_vec8(Input<Unit> buffer, int row) {
    Vec8 vec8;
    [ForceUnroll] for (int i = 0; i < kVec8Chunks; ++i) {
      vec8[i] = {block.gathered(buffer, row, column() + i * kVec4, kVec8 / kVec8Chunks), 0};
    }
    return vec8;
  }

  uint chunks_before(int row) {
    const int log2_width = kVec8Chunks == 1 ? 3 : 2;
    if (paged != 0) {
      if (block.is_paged) return int(block.offset(row, 0) - block.origin) >> log2_width;
    }
    return row * (int(block.stride) >> log2_width);
  }
};

void stage_vec8(int at, Vec8 vec8, uint format, bool is_k) {
  uint4 chunks[kPlanes] = planes_of(vec8);
  if (is_quantised(format)) chunks[0] = decoded_vec8(vec8[0], format, is_k);
  [ForceUnroll] for (int plane = 0; plane < kPlanes; ++plane) store_chunk(at + plane * kPlaneChunks, chunks[plane]);
}

// This is a thread's part of BLOCK_N rows of one input. Past the ends it takes the last row or vec8 again, which spares
// the load a branch; those meet a P or dS of 0, or the zeros of InputRows. The sequence must have a row.
struct Prefetch {
  static const int kCount = (BLOCK_N - 1) / (THREADS / kPlaneChunks) + 1;
  static const int kRounds = (kBlocks * BLOCK_N + THREADS - 1) / THREADS;
  Vec8 vec8s[kCount];
  Fetched steps[kRounds];  // Only for a k of blocks, the threads also take the rows' steps, one each, block by block.

  // The threads take as many whole rows of `columns` at once as they can.
  static int rows_at_once(int columns) { return THREADS / (columns / kVec8); }
  static int row(int columns, int i) { return uint(thread) / uint(columns / kVec8) + i * rows_at_once(columns); }
  static int vec8(int columns) { return uint(thread) % uint(columns / kVec8); }
  static bool is_needed(int columns, int i) { return i * rows_at_once(columns) < BLOCK_N; }

  static bool is_own(int columns, int i) {
    return and(or(THREADS % (columns / kVec8) == 0, row(columns, 0) < rows_at_once(columns)),
               or((i + 1) * rows_at_once(columns) <= BLOCK_N, row(columns, i) < BLOCK_N));
  }

  __init() {
    vec8s = {};
    steps = {};
  }

  __init(Input<Unit> buffer, Source source, int first) {
    this = Prefetch();
    [ForceUnroll] for (int i = 0; i < kCount; ++i) {
      if (is_needed(source.columns, i)) vec8s[i] = source.nearest_vec8(buffer, first + row(source.columns, i));
    }
  }

  [mutating] void fetch_steps(Block block, int first) {
    [ForceUnroll] for (int i = 0; i < kRounds; ++i) {
      const int number = thread + i * THREADS;
      steps[i] = block.nearest_codes(k, first + number % BLOCK_N, number / BLOCK_N * kBlockElements, kVec4);
    }
  }

  void store(int at, int columns, uint format, bool is_k) {
    [ForceUnroll] for (int i = 0; i < kCount; ++i) {
      if (is_needed(columns, i) && is_own(columns, i)) {
        stage_vec8(at + row(columns, i) * kStagePitch + vec8(columns), vec8s[i], format, is_k);
      }
    }
  }

  void store_steps(int at) {
    [ForceUnroll] for (int i = 0; i < kRounds; ++i) {
      const uint step = asuint(step_of(steps[i], key_format));
      store_words(at + i * THREADS / 4, kBlocks * BLOCK_N - i * THREADS, step, thread);
    }
  }
};

struct Stage {
  int at;

  // Each of these gives the chunk at which the rows for one fragment of S begin.
  int k(int fragment) { return at + fragment * MMA_N * kStagePitch; }
  int v(int fragment) { return k(fragment) + BLOCK_N * kStagePitch; }
  int q(int fragment) { return k(fragment); }
  int d_out(int fragment) { return v(fragment); }
  int lse(int fragment) { return at + 2 * BLOCK_N * kStagePitch + fragment * kPitchC; }
  int steps(int fragment) { return lse(fragment); }
  int delta(int fragment) { return lse(fragment) + BLOCK_N / 4; }
  int row_factor(int fragment) { return delta(fragment) + BLOCK_N / 4; }

  [mutating] void flip() { at = (STAGES - 1) * kStageChunks - at; }

  void store_k(Prefetch k_or_q) {
    k_or_q.store(k(0), head_columns, key_format, true);
    if (has_blocks(key_format)) k_or_q.store_steps(steps(0));
  }

  void store_v(Prefetch v_or_d_out) { v_or_d_out.store(v(0), value_columns, value_format, false); }

  // With two stages, a step needs only this one barrier.
  void fill(Prefetch k_or_q, Prefetch v_or_d_out) {
    store_k(k_or_q);
    store_v(v_or_d_out);
    synchronize();
  }
};

struct KeysAndValues {
  Source keys;
  Source values;

  __init(Head head) {
    keys = Source(k_block(head.sequence, head.kv_number, 0), head_columns);
    values = Source(v_block(head.sequence, head.kv_number, 0), value_columns);
  }

  Prefetch fetch_k(int first) {
    Prefetch fetched = Prefetch(k, keys, first);
    if (has_blocks(key_format)) fetched.fetch_steps(keys.block, first);
    return fetched;
  }

  Prefetch fetch_v(int first) { return Prefetch(v, values, first); }
};
