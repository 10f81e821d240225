// This kernel transposes Masks::by_rows into Masks::by_keys, with one thread for each pair of words. The grid's axes
// are the tile mask's batch and heads, the pairs in a line, and the lines.
#define WRITES_TABLE
#include "shader/kernels/sequence.slang"

[numthreads(THREADS, 1, 1)]
void main(uint thread: SV_DispatchThreadID) {
  const Index place = place_of(thread);
  if (is_past_the_box(place)) return;
  const uint key_tile = place.column;
  uint2 bits = 0;
  [ForceUnroll] for (uint i = 0; i < 32; ++i) {
    const uint line = min(32 * place.row + i, params.masks.row_tiles - 1);
    const uint from = offset_of(params.masks.by_rows, place.batch, place.head, line) + key_tile / 32 * 2;
    bits |= (uint2(table_word(0, from), table_word(1, from)) >> (key_tile % 32) & 1) << i;
  }
  const uint to = offset_of(params.masks.by_keys, place.batch, place.head, key_tile) + 2 * place.row;
  set_table_word(0, to, bits.x);
  set_table_word(1, to, bits.y);
}
