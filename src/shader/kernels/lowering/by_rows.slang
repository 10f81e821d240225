// This kernel writes Masks::by_rows from the key ranges, the block mask and Masks::dense_tiles, and marks in the table
// each sequence that has a bad block. The grid's axes are the tile mask's batch, heads and rows of tiles. Thread n
// writes the words of tiles 32 n and on.
#define WRITES_TABLE
#include "shader/kernels/masks.slang"

// Here and below, x is for the visible tiles and y for the full ones.
groupshared uint2 spans[kMostKeyRanges * kMaskBlock];  // Each holds a Range of tiles in its two halves.
groupshared uint2 shares[THREADS];
groupshared uint2 dealt_bits[THREADS];                 // Bit n of number t is for tile t + n * THREADS.

int tile_count() { return ((params.attention.kv_len - 1) >> params.masks.log2_tile_keys) + 1; }

uint packed(Range tiles) { return tiles.lo | greater(tiles.hi, 0) << 16; }
uint bits_of_packed(uint tiles, int first) { return bits_of_range({int(tiles & 0xffffU), int(tiles >> 16)}, first); }

// A thread past the sequence's end takes the last row again.
void stage_ranges(Tile tile, int head, int thread) {
  const int row = lesser(tile.first + thread, length_of(tile.sequence.rows) - 1);
  const int keys = params.attention.kv_len;
  const int log2_keys = params.masks.log2_tile_keys;
  [loop] for (int i = 0; i < range_count(); ++i) {
    const Range range = key_range(tile.sequence, head, row, i);
    spans[i * kMaskBlock + thread] = {packed(tiles_touched_by(range, keys, log2_keys)),
                                      packed(tiles_covered_by(range, keys, log2_keys))};
  }
}

// Each word has THREADS / `words` threads, which take `words` rows each. `words` is a power of 2.
uint2 share_of_ranges(int words, int thread) {
  const int first = 32 * (thread & (words - 1));
  uint2 bits = {0, ~0U};
  [loop] for (int row = 0; row < words; ++row) {
    uint covered = 0;
    [loop] for (int i = 0; i < range_count(); ++i) {
      const uint2 span = spans[i * kMaskBlock + (thread & -words) + row];
      bits.x |= bits_of_packed(span.x, first);
      covered |= bits_of_packed(span.y, first);
    }
    bits.y &= covered;
  }
  return bits;
}

uint2 bits_under_ranges(int words, int thread) {
  uint2 bits = {0, ~0U};
  for (int peer = thread; peer < THREADS; peer += words) bits = {bits.x | shares[peer].x, bits.y & shares[peer].y};
  return bits;
}

uint flags_under_blocks(Index place, int tile) {
  const int log2_blocks = params.masks.log2_tile_keys - kLog2MaskBlock;
  const int first = lesser(tile << log2_blocks, params.masks.blocks.columns - 1);
  const int end = lesser(first + (1 << log2_blocks), params.masks.blocks.columns);
  uint flags = 0;
  [loop] for (int block = first; block < end; ++block) {
    const int entry = block_entry(place.batch, place.head, place.row * kMaskBlock, block);
    if (is_bad_block(entry, params.masks.pattern_count)) {
      set_table_word(params.attention.table.bad_blocks, place.batch, 1);
    }
    flags |= flags_of_block(entry);
  }
  return flags;
}

// The threads take the tiles of the block mask and the dense flags in turn.
uint2 deal_tiles(Index place, int thread) {
  const View dense = params.masks.dense_tiles;
  uint2 bits = 0;
  [loop] for (int tile = thread; tile < tile_count(); tile += THREADS) {
    uint flags = kSomeVisible;
    if (is_present(dense)) flags = table_word(0, offset_of(dense, place.batch, place.head, place.row, tile));
    if (is_present(params.masks.blocks)) flags = flags_under_both(flags, flags_under_blocks(place, tile));
    bits |= uint2(uint((flags & kSomeVisible) != 0), uint(flags == kSomeVisible)) << (tile / THREADS);
  }
  return bits;
}

uint2 collected_bits(int first) {
  uint2 bits = 0;
  [ForceUnroll] for (int i = 0; i < 32; ++i) bits |= (dealt_bits[first % THREADS + i] >> (first / THREADS) & 1) << i;
  return bits;
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  static_assert(THREADS == kMaskBlock && 32 * THREADS == kMostMaskTilesInRow, "each row and each word has a thread");
  const Index place = place_of(group);
  const Tile tile = row_tile_at(place, kMaskBlock);
  const bool has_rows = tile.first < length_of(tile.sequence.rows);
  const bool has_ranges = is_present(params.masks.ranges);
  const bool deals = or(is_present(params.masks.blocks), is_present(params.masks.dense_tiles));
  if (has_rows && has_ranges) stage_ranges(tile, place.head, thread);
  if (deals) dealt_bits[thread] = deal_tiles(place, thread);
  synchronize();
  int words = 1;
  while (32 * words < tile_count()) words *= 2;
  if (has_rows && has_ranges) shares[thread] = share_of_ranges(words, thread);
  synchronize();
  if (!has_rows || 32 * thread >= tile_count()) return;
  uint2 bits = ~0U;
  if (has_ranges) bits = bits_under_ranges(words, thread);
  if (deals) bits &= collected_bits(32 * thread);
  const int line = first_tile_row_of(tile.sequence) + tile.first / kMaskBlock;
  const uint at = offset_of(params.masks.by_rows, place.batch, place.head, line) + 2 * thread;
  set_table_word(0, at, bits.x);
  set_table_word(1, at, bits.y);
}
