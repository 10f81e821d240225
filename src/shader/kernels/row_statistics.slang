// This kernel puts each row's statistics in the table: its lse, and δ = dO · O − d_lse. The grid's axes are the batch,
// the heads and the tiles of queries.
#define WRITES_TABLE
#include "shader/kernels/sequence.slang"

INPUT(BIND_SAVED_OUT, Unit, saved_out);
INPUT(BIND_SAVED_LSE, uint, lse);
INPUT(BIND_D_LSE, uint, d_lse);
INPUT(BIND_D_OUT, Unit, d_out);

static const int kLanes = THREADS / BLOCK_M;  // This many threads work on one row.

groupshared float parts[THREADS];

float part_of_delta(Sequence sequence, int head, int row, int lane) {
  const uint out_row = row_offset(params.views[BIND_SAVED_OUT], sequence, head, row);
  const uint d_out_row = row_offset(params.views[BIND_D_OUT], sequence, head, row);
  float4 sums = 0;
  for (uint column = 4 * lane; column < params.views[BIND_SAVED_OUT].columns; column += 4 * kLanes) {
    sums += load_vec4(saved_out, params.views[BIND_SAVED_OUT].format, out_row + column) *
            load_vec4(d_out, params.views[BIND_D_OUT].format, d_out_row + column);
  }
  return (sums.x + sums.y) + (sums.z + sums.w);
}

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  const Index place = place_of(group);
  const Tile tile = row_tile_at(place, BLOCK_M);
  const Sequence sequence = tile.sequence;
  const int row = tile.first + thread / kLanes;
  parts[thread] = row < sequence.band.rows ? part_of_delta(sequence, place.head, row, thread % kLanes) : 0;
  synchronize();
  if (thread % kLanes != 0 || row >= length_of(sequence.rows)) return;

  float2 statistics = float2(asfloat(lse[row_offset(params.views[BIND_SAVED_LSE], sequence, place.head, row)]), 0);
  for (int lane = 0; lane < kLanes; ++lane) statistics.y += parts[thread + lane];
  if (is_present(params.views[BIND_D_LSE])) {
    statistics.y -= asfloat(d_lse[row_offset(params.views[BIND_D_LSE], sequence, place.head, row)]);
  }
  // An empty row has no gradient, whatever its d_lse holds.
  if (statistics.x == params.minus_infinity) statistics = 0;
  const uint offset = row_statistics_offset(sequence, place.head, row);
  table[offset] = asuint(statistics.x);
  table[offset + 1] = asuint(statistics.y);
}
