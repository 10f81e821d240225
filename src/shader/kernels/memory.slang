// Every kernel declares its bindings, and loads and stores elements, through this file. Buffers hold 32-bit words, so
// that no device feature is needed.
#pragma once

#include "rules/formats.h"
#include "rules/softmax.h"
#include "shader/params.h"

using namespace anyattn.rules;
using namespace anyattn.shader;

#define Input StructuredBuffer
#define Output RWStructuredBuffer

#ifdef METAL  // Metal ignores vk::binding.
#define BOUND(number, kind, declaration) declaration : register(kind##number)
#else
#define BOUND(number, kind, declaration) [[vk::binding(number)]] declaration
#endif
#define INPUT(number, Element, name) BOUND(number, t, Input<Element> name)
#define OUTPUT(number, Element, name) BOUND(number, u, Output<Element> name)
#define UNIFORM(number, Type, name) BOUND(number, b, ConstantBuffer<Type> name)

UNIFORM(BIND_PARAMS, Params, params);

// A Unit is what one load brings from q, k, v or d_out. Quantised rows are not aligned to 16 bytes, so the programs
// that take them load single words, and the others are spared all that code.
#ifdef QUANTISED
static const bool kQuantised = true;
typealias Unit = uint;
uint word_at(Input<Unit> buffer, uint number) { return buffer[number]; }
uint4 chunk_at(Input<Unit> buffer, uint number) {
  return {buffer[4 * number], buffer[4 * number + 1], buffer[4 * number + 2], buffer[4 * number + 3]};
}
#else
static const bool kQuantised = false;
typealias Unit = uint4;
uint word_at(Input<Unit> buffer, uint number) { return picked(buffer[number / 4], number % 4); }
uint4 chunk_at(Input<Unit> buffer, uint number) { return buffer[number]; }
#endif

// The matrix programs store their results 16 bytes at a time.
#ifdef MMA_N
typealias ResultUnit = uint4;
#else
typealias ResultUnit = uint;
#endif

[vk::constant_id(kQueryFormat)] const uint query_format = 0;
[vk::constant_id(kKeyFormat)] const uint key_format = 0;
[vk::constant_id(kValueFormat)] const uint value_format = 0;
[vk::constant_id(kGeneral)] const uint general = 0;
[vk::constant_id(kPaged)] const uint paged = 0;
[vk::constant_id(kUsesVec8)] const uint vec8_loads = 0;
[vk::constant_id(kHidesFirstKeys)] const uint hides_first_keys = 0;
[vk::constant_id(kUnalignedKv)] const uint unaligned_kv = 0;
[vk::constant_id(kRenormalises)] const uint renormalises = 0;
[vk::constant_id(kListsKeys)] const uint lists_keys = 0;
[vk::constant_id(kMixedBatch)] const uint mixed_batch = 0;
[vk::constant_id(kMasked)] const uint masked = 0;
[vk::constant_id(kRelative)] const uint relative = 0;
[vk::constant_id(kPacks)] const uint packs = 0;
[vk::constant_id(kSplits)] const uint splits = 0;
[vk::constant_id(kLacksIndices)] const uint lacks_indices = 0;

// These bits are a NaN in f32, and two in f16 and in bf16. A NaN is stored as bits, since WGSL promises nothing of one
// in arithmetic.
static const uint kNanBits = 0x7fff7fffU;

// Returns the place in the grid of an item of this dispatch. An item is a workgroup, or in the untiled kernels a
// thread.
Index place_of(uint item) {
  const uint number = params.first_item + item;
  const uint rows = number / params.count.column;
  const uint heads = rows / params.count.row;
  return {params.first.batch + heads / params.count.head, params.first.head + heads % params.count.head,
          params.first.row + rows % params.count.row, params.first.column + number % params.count.column};
}

// Groups go head by head, so that they share its keys in the cache. Where their lengths differ, the heads of the last
// `groups` go tile by tile instead: a long tile that began last would end alone.
Index interleaved_place_of(uint item, uint groups) {
  const uint per_head = params.count.row * params.count.column;
  const uint heads = params.count.batch * params.count.head;
  const uint last_heads = min(heads, groups / per_head);
  const uint start = (heads - last_heads) * per_head;
  const uint number = params.first_item + item;
  if (number < start) return place_of(item);
  return place_of(start + (number - start) % last_heads * per_head + (number - start) / last_heads - params.first_item);
}

Index balanced_place_of(uint item) { return interleaved_place_of(item, params.attention.window_right < 0 ? 0 : 256); }

// Under a causal mask the last tiles of queries take longest, so this starts them first.
Index reversed_place_of(uint item) {
  Index place = balanced_place_of(item);
  place.row = 2 * params.first.row + params.count.row - 1 - place.row;
  return place;
}

bool is_past_the_box(Index place) { return place.batch - params.first.batch >= params.count.batch; }

int divide_up(int count, int unit) { return uint(count + unit - 1) / uint(unit); }

void synchronize() { GroupMemoryBarrierWithGroupSync(); }

bool uses_vec8() { return vec8_loads != 0; }

bool is_present(View view) { return view.format != kAbsent; }

uint offset_of(View view, uint batch_index, uint head, uint row, uint column = 0) {
  return view.origin + batch_index * view.stride.batch + head * view.stride.head + row * view.stride.row +
         column * view.stride.column;
}

float2 widened(uint pair, uint format) {
  return format == kF16 ? unpackHalf2x16ToFloat(pair) : asfloat(uint2(pair << 16, pair & 0xffff0000U));
}

// This rounds by hand, since the built-in conversions leave rounding and overflow to the device.
uint rounded_to_f16(uint magnitude) {
  if (magnitude >= 0x477ff000U) return 0x7c00U;
  // Below 2^-14 the result is subnormal, and the addition rounds it.
  if (magnitude < 0x38800000U) return asuint(asfloat(magnitude) + 0.5F) - 0x3f000000U;
  return (magnitude - 0x38000000U + 0xfffU + ((magnitude >> 13) & 1)) >> 13;
}

// Rounds to the nearest f16 or bf16, with ties to even.
uint narrowed(float value, uint format) {
  const uint magnitude = asuint(value) & 0x7fffffffU;
  if (magnitude > 0x7f800000U) return 0x7fffU;
  const uint rounded =
      format == kF16 ? rounded_to_f16(magnitude) : (magnitude + 0x7fffU + ((magnitude >> 16) & 1)) >> 16;
  return ((asuint(value) >> 16) & 0x8000U) | rounded;
}

uint width_of(uint format) { return format == kF32 ? 32 : format >= kByte ? 8 : 16; }

// Returns an element as it is stored.
uint load_bits(Input<uint> buffer, uint format, uint offset) {
  if (format == kF32) return buffer[offset];
  if (format >= kByte) return (buffer[offset / 4] >> (offset % 4 * 8)) & 0xffU;
  return (buffer[offset / 2] >> (offset % 2 * 16)) & 0xffffU;
}

float value_of(uint bits, uint format) { return format == kF32 ? asfloat(bits) : widened(bits, format).x; }
uint bits_of(float value, uint format) { return format == kF32 ? asuint(value) : narrowed(value, format); }

uint converted(uint bits, uint from, uint to) {
  if (from == to) return bits;
  return bits_of(from == kE4m3 ? widen_e4m3(bits) : value_of(bits, from), to);
}

float load(Input<uint> buffer, uint format, uint offset) { return value_of(load_bits(buffer, format, offset), format); }

// Stores one element without touching the rest of its word, which belongs to other threads or lies outside the tensor.
// If several threads store to one element, one of them wins whole.
void store_bits(Output<Atomic<uint>> buffer, uint format, uint offset, uint bits) {
  if (format == kF32) {
    buffer[offset].store(bits);
    return;
  }
  const uint width = width_of(format);
  const uint word = offset / (32 / width);
  const uint shift = offset * width % 32;
  const uint field = ((1U << width) - 1) << shift;
  const uint before = buffer[word].load() & field;
  // The loop tests what the word then holds, since an exchange may fail for no reason.
  [loop] for (uint seen = buffer[word].load(); (seen & field) == before && before != bits << shift;
              seen = buffer[word].load()) {
    buffer[word].compareExchange(seen, (seen & ~field) | (bits << shift));
  }
}

// This is a vec4 or a vec8 that has been fetched but not yet decoded.
struct Fetched {
  uint4 words;
  uint offset;

  // Returns the second vec4 of a vec8 of 16-bit elements.
  Fetched second_half() { return {words.zwzw, 0}; }
};

// A vec4 is four adjacent elements at an offset that is a multiple of 4. Fetching is separate from decoding, so that
// several fetches can be in flight.
uint4 fetch_vec4(Input<Unit> buffer, uint format, uint offset) {
  return chunk_at(buffer, offset >> (format == kF32 ? 2 : 3));
}

float4 decoded_vec4(uint4 words, uint format, uint offset) {
  if (format == kF32) return asfloat(words);
  const uint2 pairs = select(bool2((offset & 4) == 0), words.xy, words.zw);
  return float4(widened(pairs.x, format), widened(pairs.y, format));
}

float4 load_vec4(Input<Unit> buffer, uint format, uint offset) {
  return decoded_vec4(fetch_vec4(buffer, format, offset), format, offset);
}

// Returns four[i] by selection, since a run-time index would move the vector out of the registers.
T picked<T>(vector<T, 4> four, int i) {
  return select(i < 2, select(i == 0, four.x, four.y), select(i == 2, four.z, four.w));
}

// Loads `count` elements of a row from `column` on, from a tensor with any strides, and lays them out as an aligned row
// would have them. They must fit in 16 bytes. Those past the row's end are zeros.
uint4 gather(Input<Unit> buffer, uint format, uint row_start, uint stride, int column, int columns, int count) {
  uint4 words = 0;
  [ForceUnroll] for (int i = 0; i < kVec8; ++i) {
    const uint offset = row_start + lesser(column + i, columns - 1) * stride;
    if (kQuantised && format == kE4m3) {
      const uint code = select(column + i < columns, word_at(buffer, offset / 4) >> (offset % 4 * 8) & 0xffU, 0U);
      if (i < count) words[i / 4] |= code << (i % 4 * 8);
      continue;
    }
    const uint word = select(column + i < columns, word_at(buffer, format == kF32 ? offset : offset / 2), 0U);
    if (i < count && format == kF32) words[i % kVec4] = word;
    if (i < count && format != kF32) words[i / 2] |= ((word >> (offset % 2 * 16)) & 0xffffU) << (i % 2 * 16);
  }
  return words;
}

void store_nan_vec4(Output<uint> buffer, uint format, uint offset) {
  const uint first = format == kF32 ? offset : offset / 2;
  for (uint i = 0; i < (format == kF32 ? 4 : 2); ++i) buffer[first + i] = kNanBits;
}

// The rows of the matrix programs are whole vec8s, so this fills the vec4's whole chunk.
void store_nan_vec4(Output<uint4> buffer, uint format, uint offset) {
  buffer[offset >> (format == kF32 ? 2 : 3)] = kNanBits;
}

void store_f32_vec4(Output<uint4> buffer, uint offset, float4 values) { buffer[offset / kVec4] = asuint(values); }
void store_f32_vec4(Output<uint> buffer, uint offset, float4 values) { store_vec4(buffer, kF32, offset, values); }

void store_vec4(Output<uint> buffer, uint format, uint offset, float4 values) {
  if (format == kF32) {
    [ForceUnroll] for (int i = 0; i < 4; ++i) buffer[offset + i] = asuint(values[i]);
    return;
  }
  buffer[offset / 2] = narrowed(values.x, format) | (narrowed(values.y, format) << 16);
  buffer[offset / 2 + 1] = narrowed(values.z, format) | (narrowed(values.w, format) << 16);
}
