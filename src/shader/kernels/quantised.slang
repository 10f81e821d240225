// This file fetches and decodes the rows of k and v in e4m3, q8_0 and q4_0. In each of them an element is a code times
// a step d, and both are exact in f32, so a kernel may apply d to a sum of products with codes.
#pragma once

#include "shader/kernels/memory.slang"

// These two are inlined, so that the other programs have none of this file's code.
[ForceInline] bool has_blocks(uint format) { return kQuantised && (format == kQ8 || format == kQ4); }
[ForceInline] bool is_quantised(uint format) { return kQuantised && format >= kE4m3; }

uint block_bytes(uint format) { return format == kQ8 ? kQ8BlockBytes : kQ4BlockBytes; }

// Counts the elements of a row, whereas a view of blocks counts its bytes.
int elements_of(View view, uint format) {
  if (has_blocks(format)) return view.columns / block_bytes(format) * kBlockElements;
  return view.columns;
}

// Fetches the vec4 or vec8 at `column` of the row that begins at byte `row_start`; `count` says which. A block may
// begin in the middle of a word, so its codes take up to three words, and the fourth holds d. Of the result's offset,
// bit 1 then says that d is in the high half of its word, and bit 2 that the codes are high nibbles.
Fetched fetch_codes(Input<Unit> buffer, uint format, uint row_start, uint column, int count) {
  Fetched fetched = {uint4(0), 0};
  if (format == kE4m3) {
    fetched.words.x = word_at(buffer, (row_start + column) / 4);
    if (count == kVec8) fetched.words.y = word_at(buffer, (row_start + column) / 4 + 1);
    return fetched;
  }
  const uint block = row_start + column / kBlockElements * block_bytes(format);
  const uint codes = block + 2 + column % (block_bytes(format) - 2);
  fetched.words.x = word_at(buffer, codes / 4);
  fetched.words.y = word_at(buffer, count == kVec8 ? codes / 4 + 1 : (codes + 2) / 4);
  if (count == kVec8) fetched.words.z = word_at(buffer, (codes + 6) / 4);
  fetched.words.w = word_at(buffer, block / 4);
  fetched.offset = block & 2;
  if (format == kQ4) fetched.offset |= column / 4 & 4;
  return fetched;
}

float step_of(Fetched fetched, uint format) {
  if (format == kE4m3) return 256;
  return widened(fetched.words.w >> (fetched.offset & 2) * 8, kF16).x;
}

// An e4m3 number's bits, put into an f16, make 1/256 of it. NaN's code also gets the top bit of the exponent.
float4 e4m3_codes(uint word) {
  const uint sizes = word & 0x7f7f7f7fU;
  const uint marked = sizes | ((sizes + 0x01010101U) & 0x80808080U);
  const float2 even = widened((marked << 7 & 0x7f807f80U) | (word << 8 & 0x80008000U), kF16);
  const float2 odd = widened((marked >> 1 & 0x7f807f80U) | (word & 0x80008000U), kF16);
  return {even.x, odd.x, even.y, odd.y};
}

// Gives the bits of each byte that `mask` picks, after an exclusive or with `flip`, less `zero`. They go into the
// fractions of floats in which they count as whole numbers, since GPUs convert integers at a fraction of that speed.
float4 integer_codes(uint word, uint mask, uint flip, float zero) {
  const uint4 bits = uint4(word, word, word >> 16, word >> 16) & uint4(mask, mask << 8, mask, mask << 8);
  const float4 powers = {8388608, 32768, 8388608, 32768};
  return asfloat(bits ^ (asuint(powers) | uint4(flip, flip << 8, flip, flip << 8))) - (powers + zero);
}

// Returns the codes of a fetched vec4, or of one side of a vec8.
float4 codes_of(Fetched fetched, uint format, int side) {
  if (format == kE4m3) return e4m3_codes(fetched.words[side]);
  const uint straddling = fetched.words[side] >> 16 | fetched.words[side + 1] << 16;
  const uint word = select((fetched.offset & 2) != 0, fetched.words[side], straddling);
  if (format == kQ8) return integer_codes(word, 0xff, 0x80, 128);
  return integer_codes(word >> (fetched.offset & 4), 0xf, 0, 8);
}
