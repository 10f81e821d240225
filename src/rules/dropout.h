// Dropout is a pure function of (seed, batch index, head, row, key). Rows and keys are hashed apart and then combined,
// so that a kernel pays six integer operations for each pair whichever way it holds its tile.
#pragma once

#include "rules/portable.h"

namespace anyattn::rules {

// This is a bijection in which every input bit affects every output bit.
ANYATTN_RULE unsigned scramble(unsigned x) {
  x = (x ^ (x >> 16U)) * 0x7feb352dU;
  x = (x ^ (x >> 15U)) * 0x846ca68bU;
  return x ^ (x >> 16U);
}

// Each head has 64 bits, so that two heads never share a pattern in practice.
struct DropoutStream {
  unsigned rows;
  unsigned keys;
};

ANYATTN_RULE DropoutStream dropout_stream(unsigned seed_low, unsigned seed_high, int batch_index, int head) {
  const unsigned first = scramble(scramble(seed_low + 0x9e3779b9U) ^ seed_high);
  const unsigned second = scramble(first + seed_high + 0x85ebca6bU);
  return {scramble(scramble(first + unsigned(batch_index)) + unsigned(head)),
          scramble(scramble(second + unsigned(head)) + unsigned(batch_index))};
}

ANYATTN_RULE unsigned dropout_row_hash(DropoutStream stream, int row) {
  return scramble(stream.rows + unsigned(row) * 0x9e3779b9U);
}

ANYATTN_RULE unsigned dropout_key_hash(DropoutStream stream, int key) {
  return scramble(stream.keys + unsigned(key) * 0xc2b2ae35U);
}

// `threshold` is floor(dropout * 2^32).
ANYATTN_RULE bool dropout_keeps(unsigned row_hash, unsigned key_hash, unsigned threshold) {
  const unsigned x = (row_hash ^ key_hash) * 0x7feb352dU;
  return (x ^ (x >> 15U)) * 0x846ca68bU >= threshold;
}

}  // namespace anyattn::rules
