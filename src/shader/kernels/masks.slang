// This file reads the masks themselves: the dense one, the key ranges and the block mask.
#pragma once

#include "shader/kernels/sequence.slang"

// The kernels for dk and dv work on the transpose of S, so the rows of their tiles are keys and the columns are
// queries. They write dv through the binding that is otherwise the mask.
#ifdef TRANSPOSED
OUTPUT(BIND_DV, ResultUnit, mask_or_dv);
static const bool kTransposed = true;
#else
INPUT(BIND_MASK, uint, mask_or_dv);
static const bool kTransposed = false;
#endif
INPUT(BIND_BIAS, uint, bias);

// Plain scores have no bias, so those kernels then take the mask in its place.
bool is_mask_at_bias() { return kTransposed && general == 0; }

View mask_view() {
  if (is_mask_at_bias()) return params.views[BIND_BIAS];
  return params.views[BIND_MASK];
}

uint mask_word(uint number) {
  if (is_mask_at_bias()) return bias[number];
#if defined(TRANSPOSED) && defined(MMA_N)
  return picked(mask_or_dv[number / 4], number % 4);
#else
  return mask_or_dv[number];
#endif
}

bool has_dense_mask() { return mask_view().format == kByte; }
bool has_masks() { return or(has_dense_mask(), or(is_present(params.masks.ranges), is_present(params.masks.blocks))); }

Range key_range(Sequence sequence, int head, int row, int number) {
  const View view = params.masks.ranges;
  const uint lo = row_offset(view, sequence, head, row) + 2 * number * view.stride.column;
  return {asint(table_word(0, lo)), asint(table_word(0, lo + view.stride.column))};
}

int range_count() { return params.masks.ranges.columns / 2; }

// A block past the row's end gets the last one's entry.
int block_entry(int batch_index, int head, int row, int block) {
  const View view = params.masks.blocks;
  const int column = lesser(block, view.columns - 1);
  return asint(table_word(0, offset_of(view, batch_index, head, row >> kLog2MaskBlock, column)));
}

// Returns the bits of a row's keys from 32 * `number` on.
uint block_word(int batch_index, int head, int row, int number) {
  const int entry = block_entry(batch_index, head, row, number / 2);
  if (!has_pattern(entry, params.masks.pattern_count)) return select(entry == kBlockVisible, ~0U, 0U);
  return table_word(params.attention.table.block_patterns, (entry * kMaskBlock + row % kMaskBlock) * 2 + number % 2);
}

// From here on, bit n tells whether a row sees key `first` + n. The row and the first key must
// exist. This one asks the key ranges and the block mask.
uint sparse_bits(Sequence sequence, int head, int row, int first) {
  uint bits = ~0U;
  if (is_present(params.masks.ranges)) {
    bits = 0;
    [loop] for (int i = 0; i < range_count(); ++i) bits |= bits_of_range(key_range(sequence, head, row, i), first);
  }
  if (is_present(params.masks.blocks)) {
    const uint shift = first & 31;
    uint word = block_word(sequence.batch_index, head, row, first >> 5) >> shift;
    if (shift != 0) word |= block_word(sequence.batch_index, head, row, (first >> 5) + 1) << (32 - shift);
    bits &= word;
  }
  return bits;
}

// Gives one bit for each of the four bytes that is not 0.
uint bits_of_bytes(uint word) {
  const uint high_bits = (word | ((word & 0x7f7f7f7fU) + 0x7f7f7f7fU)) & 0x80808080U;
  return high_bits * 0x204081U >> 28;
}

// Only the first `count` bits have a meaning, and only those of keys that exist. `count` is a multiple of 8.
uint dense_bits(int batch_index, int head, int row, int first, int count) {
  const View view = mask_view();
  const uint start = offset_of(view, batch_index, head, row, first);
  const int last = lesser(params.attention.kv_len - first, count) - 1;
  uint bits = 0;
  if (view.stride.column == 1) {
    const uint last_word = (start + last) / 4;
    [ForceUnroll] for (int i = 0; i < 8; ++i) {
      if (4 * i < count) bits |= bits_of_bytes(mask_word(min(start / 4 + i, last_word))) << (4 * i);
    }
    // Keys that begin within a word end in one more.
    const uint shift = start % 4;
    if (shift != 0) bits = bits >> shift | bits_of_bytes(mask_word(last_word)) << (count - shift);
    return bits;
  }
  [loop] for (int key = 0; key < count; key += 8) {
    [ForceUnroll] for (int i = 0; i < 8; ++i) {
      const uint offset = start + lesser(key + i, last) * view.stride.column;
      bits |= uint((mask_word(offset / 4) >> (offset % 4 * 8) & 0xffU) != 0) << (key + i);
    }
  }
  return bits;
}

// This and the next take any row and keys.
uint band_bits(Band band, int row, int first) {
  return select(row < band.rows, bits_of_range(keys_of_row(band, row), first), 0U);
}

// This asks the band and all the masks.
uint shown_bits(Sequence sequence, int head, int row, int first, int count) {
  uint bits = band_bits(sequence.band, row, first);
  if (bits != 0) {
    bits &= sparse_bits(sequence, head, row, first);
    if (has_dense_mask()) bits &= dense_bits(sequence.batch_index, head, row, first, count);
  }
  return bits;
}
