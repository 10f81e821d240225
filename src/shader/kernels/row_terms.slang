// Puts each row's lse and delta, which is d_out . out - d_lse, in the table. The grid is entries, heads and row tiles.
#define WRITES_TABLE
#include "shader/kernels/sequence.slang"

INPUT(BIND_SAVED_OUT, uint4, outputs);
INPUT(BIND_SAVED_LSE, uint, lse);
INPUT(BIND_D_LSE, uint, d_lse);
INPUT(BIND_D_OUT, uint4, d_out);

static const int kLanes = THREADS / LINES;  // of one row

groupshared float parts[THREADS];

float part_of_delta(Sequence sequence, int head, int row, int lane) {
  const uint out_row = row_offset(params.views[BIND_SAVED_OUT], sequence, head, row);
  const uint d_out_row = row_offset(params.views[BIND_D_OUT], sequence, head, row);
  float4 sums = 0;
  for (uint column = 4 * lane; column < params.views[BIND_SAVED_OUT].columns; column += 4 * kLanes) {
    sums += load_quad(outputs, params.views[BIND_SAVED_OUT].format, out_row + column) *
            load_quad(d_out, params.views[BIND_D_OUT].format, d_out_row + column);
  }
  return (sums.x + sums.y) + (sums.z + sums.w);
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  const Index place = place_of(group);
  const Tile tile = row_tile_at(place, LINES);
  const Sequence sequence = tile.sequence;
  const int row = tile.first + thread / kLanes;
  parts[thread] = row < sequence.band.rows ? part_of_delta(sequence, place.head, row, thread % kLanes) : 0;
  synchronize();
  if (thread % kLanes != 0 || row >= length_of(sequence.rows)) return;

  float2 terms = float2(asfloat(lse[row_offset(params.views[BIND_SAVED_LSE], sequence, place.head, row)]), 0);
  for (int lane = 0; lane < kLanes; ++lane) terms.y += parts[thread + lane];
  if (is_present(params.views[BIND_D_LSE])) terms.y -= asfloat(d_lse[row_offset(params.views[BIND_D_LSE], sequence, place.head, row)]);
  // An empty row has no gradient, whatever its d_lse holds.
  if (terms.x == params.minus_infinity) terms = 0;
  const uint offset = row_terms_offset(sequence, place.head, row);
  table[offset] = asuint(terms.x);
  table[offset + 1] = asuint(terms.y);
}
