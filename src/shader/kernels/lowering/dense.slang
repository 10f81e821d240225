// This kernel finds each tile's flags under the dense mask and the bias. A bias counts as masking wherever it is not 0,
// so that no kernel need read it in a full tile. The grid's axes are those of Masks::dense_tiles.
#define WRITES_TABLE
#include "shader/kernels/masks.slang"
#include "shader/kernels/vote.slang"

static const uint kBoth = kSomeVisible | kSomeMasked;
static const int kLoads = 8;  // A thread has this many in flight.

uint flags_of(bool is_visible, bool is_masked) {
  return select(is_visible, kSomeVisible, 0U) | select(is_masked, kSomeMasked, 0U);
}

// Takes a word that is full of the elements of a mask or a bias.
uint flags_of_word(uint word, uint format) {
  if (format == kByte) return flags_of(word != 0, bits_of_bytes(word) != 15);
  const uint hidden = format == kF32 ? 0xff800000U : format == kF16 ? 0xfc00fc00U : 0xff80ff80U;
  return flags_of(word != hidden, word != 0);
}

// This is one tile of the mask or of the bias. Aligned rows are read in whole words, and others element by element.
struct DenseTile {
  View view;
  uint origin;
  int rows;
  int loads_in_row;
  bool is_in_words;

  __init(View operand, Index place) {
    const int log2_keys = params.masks.log2_tile_keys;
    const uint per_word = 32 / width_of(operand.format);
    const Index stride = operand.stride;
    view = operand;
    origin = offset_of(view, place.batch, place.head, place.row * kMaskBlock, place.column << log2_keys);
    rows = select(stride.row == 0, 1, lesser(params.attention.q_len - place.row * kMaskBlock, kMaskBlock));
    const int keys =
        select(stride.column == 0, 1, lesser(params.attention.kv_len - (place.column << log2_keys), 1 << log2_keys));
    is_in_words = and(stride.column == 1, (origin | stride.row | keys) % per_word == 0);
    loads_in_row = select(is_in_words, keys / per_word, keys);
  }

  uint flags_at(Input<uint> buffer, int row, int load) {
    const uint width = width_of(view.format);
    const uint log2_per_word = 2 - width / 16;
    const uint step = select(is_in_words, 1U << log2_per_word, view.stride.column);
    const uint offset = origin + row * view.stride.row + load * step;
    const uint word = buffer[offset >> log2_per_word];
    const uint element = word >> (offset * width % 32) & ~0U >> (32 - width);
    return flags_of_word(select(is_in_words, word, element * (~0U / (~0U >> (32 - width)))), view.format);
  }

  // Sixteen threads go along each row, and stop once they have seen both flags.
  uint flags_of_share(Input<uint> buffer, int thread) {
    static const int kRowsAtOnce = THREADS / 16;
    uint flags = 0;
    [loop] for (int load = thread % 16; load < loads_in_row; load += 16) {
      [loop] for (int row = thread / 16; row < rows && flags != kBoth; row += kLoads * kRowsAtOnce) {
        [ForceUnroll] for (int i = 0; i < kLoads; ++i) {
          flags |= flags_at(buffer, lesser(row + i * kRowsAtOnce, rows - 1), load);
        }
      }
    }
    return flags;
  }
};

// Sequences that share a tile and have lengths of their own are not asked.
bool may_be_in_band(Index place) {
  const Index stride = params.masks.dense_tiles.stride;
  const Attention call = params.attention;
  if (stride.batch == 0 && call.batch > 1 && call.table.given_operands != 0) return true;
  const int first_row = place.row * kMaskBlock;
  const Range rows = {first_row, stride.row == 0 ? call.q_len : first_row + kMaskBlock};
  const Range keys = keys_of_any_row(sequence_of(place.batch).band, rows);
  const Range tiles = tiles_touched_by(keys, call.kv_len, params.masks.log2_tile_keys);
  return stride.column == 0 || contains(tiles, place.column);
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  const Index place = place_of(group);
  const uint at = offset_of(params.masks.dense_tiles, place.batch, place.head, place.row, place.column);
  const bool has_bias = is_present(params.views[BIND_BIAS]);
  // Most biases are finite and not 0, which their first word shows.
  if (has_bias && !has_dense_mask() && DenseTile(params.views[BIND_BIAS], place).flags_at(bias, 0, 0) == kBoth) {
    if (thread == 0) set_table_word(0, at, kBoth);
    return;
  }
  uint2 flags = kSomeMasked;
  if (may_be_in_band(place)) {
    flags = kSomeVisible;
    if (has_dense_mask()) flags.x = DenseTile(mask_view(), place).flags_of_share(mask_or_dv, thread);
    if (has_bias) flags.y = DenseTile(params.views[BIND_BIAS], place).flags_of_share(bias, thread);
  }
  const uint all = bits_of_any(flags.x | flags.y << 2, thread);
  if (thread == 0) set_table_word(0, at, flags_under_both(all & kBoth, all >> 2));
}
