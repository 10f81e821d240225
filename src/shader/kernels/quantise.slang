// This kernel appends to a quantised cache, whose format is key_format. A thread takes one block of a fresh row, or in
// e4m3 one vec4. It stores whole words where it can. Any other word may hold bytes of other threads, or of other rows.
#define QUANTISED
#include "shader/kernels/exact.slang"
#include "shader/kernels/quantised.slang"
#include "shader/kernels/slots.slang"

INPUT(BIND_SCALES, uint, scales);

// Returns the bits of a fresh element as an f32.
uint fresh_bits(Index at, uint column) {
  const View view = params.views[BIND_SOURCE];
  const uint bits = load_bits(fresh, view.format, offset_of(view, at.batch, at.head, at.row, column));
  return converted(bits, view.format, kF32);
}

void append_e4m3(Index at, int slot) {
  const View to = params.views[BIND_RESULT];
  uint scale = params.scale_bits;
  if (is_present(params.views[BIND_SCALES])) scale = scales[offset_of(params.views[BIND_SCALES], at.batch, at.head, 0)];
  if (magnitude_of(scale) == 0) scale = asuint(1.0F);
  const uint first = kVec4 * at.column;
  const uint count = min(to.columns - first, kVec4);
  uint codes = 0;
  [loop] for (uint i = 0; i < count; ++i) {
    codes |= narrow_to_e4m3(asfloat(exact_quotient(fresh_bits(at, first + i), scale))) << 8 * i;
  }
  const uint offset = cache_offset(slot, at.head, first);
  if (count == kVec4 && to.stride.column == 1 && offset % 4 == 0) {
    store_bits(cache, kF32, offset / 4, codes);
    return;
  }
  [loop] for (uint i = 0; i < count; ++i) {
    store_bits(cache, kByte, offset + i * to.stride.column, codes >> 8 * i & 0xff);
  }
}

// This follows ggml's reference quantiser, as rules/formats.h describes it.
struct BlockQuantiser {
  Index at;
  uint step;
  uint inverse;

  __init(Index place) {
    at = place;
    uint extreme = 0;
    for (int i = 0; i < kBlockElements; ++i) {
      const uint bits = fresh_bits(place, kBlockElements * place.column + i);
      if (magnitude_of(bits) > magnitude_of(extreme)) extreme = bits;
    }
    if (key_format == kQ8) {
      step = exact_quotient(magnitude_of(extreme), asuint(127.0F));
    } else {
      step = exact_product(extreme, asuint(-0.125F));
    }
    inverse = magnitude_of(step) == 0 ? 0 : exact_quotient(asuint(1.0F), step);
  }

  // A product that is not finite counts as 0. Its block's d is then 0, or not finite either.
  float product(int element) {
    const uint bits = exact_product(fresh_bits(at, kBlockElements * at.column + element), inverse);
    return asfloat(magnitude_of(bits) < kInfinityBits ? bits : 0);
  }

  uint code_byte(int number) {
    if (key_format == kQ8) return q8_0_code(product(number)) & 0xff;
    return q4_0_code(product(number)) | q4_0_code(product(number + kBlockElements / 2)) << 4;
  }
};

void append_block(Index at, int slot) {
  const BlockQuantiser block = BlockQuantiser(at);
  const uint first = cache_offset(slot, at.head, at.column * block_bytes(key_format)) / 2;
  const uint last = first + block_bytes(key_format) / 2 - 1;
  // The loop goes through the block's halves of words, of which d is the first.
  uint word = narrowed(asfloat(block.step), kF16) << 16;
  if (first % 2 == 1) store_bits(cache, kF16, first, word >> 16);
  [loop] for (uint place = first + 1; place <= last; ++place) {
    const int number = 2 * (place - first - 1);
    word = word >> 16 | block.code_byte(number) << 16 | block.code_byte(number + 1) << 24;
    if (place % 2 == 1) store_bits(cache, kF32, place / 2, word);
  }
  if (last % 2 == 0) store_bits(cache, kF16, last, word >> 16);
}

[numthreads(THREADS, 1, 1)]
void main(uint thread: SV_DispatchThreadID) {
  const Index at = place_of(thread);
  const int slot = slot_of(at);
  if (slot < 0) return;
  if (key_format == kE4m3) {
    append_e4m3(at, slot);
  } else {
    append_block(at, slot);
  }
}
