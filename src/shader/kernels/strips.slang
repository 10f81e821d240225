// d_relative_bias sums dS along its diagonals. A strip is the tiles of kStripRows by kStripKeys whose first key lies at
// one distance from their first row. It leaves kStripSums sums in the workspace, which therefore grows only linearly.
// Sum n is that of the scores whose key less their row is the strip's distance + n - kStripRows.
#pragma once

#include "shader/kernels/sequence.slang"

static const int kStripsPerRowTile = kStripRows / kStripKeys;

int tiles_before(uint offsets, int batch_index, int total, int size) {
  if (offsets == kAbsent) return batch_index * divide_up(total, size);
  return owned_range(offsets, batch_index, total).lo / size + batch_index;
}

// The strips of all the sequences are numbered in one run, which leaves room for each one's ragged tiles.
int first_strip_of(int batch_index) {
  const Attention call = params.attention;
  return kStripsPerRowTile * tiles_before(call.table.cu_seqlens_q, batch_index, call.q_len, kStripRows) +
         tiles_before(call.table.cu_seqlens_k, batch_index, call.kv_len, kStripKeys);
}

// Gives the distances of a sequence's strips, in units of kStripKeys.
Range strips_of(Sequence sequence) {
  return {-kStripsPerRowTile * divide_up(length_of(sequence.rows), kStripRows),
          divide_up(length_of(sequence.keys), kStripKeys)};
}
