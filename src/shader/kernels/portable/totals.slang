// This kernel ends the five-product backward: it adds up the slots of dq, or the parts of dk or dv, in a fixed order.
// The grid's axes are the batch, the gradient's heads and the tiles of its rows. Params::outputs is 0 for dq.
#include "shader/kernels/bad_sequence.slang"
#include "shader/kernels/portable/sums.slang"

INPUT(BIND_SOURCE, float4, sums);
OUTPUT(BIND_RESULT, uint, result);

static const int kLanes = THREADS / BLOCK_M;  // This many threads work on one row.

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint thread: SV_GroupIndex) {
  const Attention call = params.attention;
  const Index place = place_of(group);
  const Tile tile = {sequence_of(place.batch), int(place.row * BLOCK_M)};
  const bool is_dq = params.outputs == 0;
  const int length = select(is_dq, call.q_len, call.kv_len);
  if (tile.sequence.is_bad) {
    fill_with_nan(result, params.views[BIND_RESULT], tile, place, {0, length}, thread);
    return;
  }
  const int heads = select(is_dq, call.group_size, 1);
  const int first_of_keys = select(params.outputs == kDk, first_dk_row(0), first_dv_row(0));
  const int first = select(is_dq, first_dq_row(place.head % heads, 0), first_of_keys);
  const Rows rows = Rows(params.views[BIND_SOURCE], place.batch, place.head / heads, first + tile.first, length);
  const Block block = result_block(params.views[BIND_RESULT], tile, place.head, {0, length});
  const int in_use = select(is_dq, tile.sequence.band.rows, tile.sequence.band.keys) - tile.first;
  const int row = thread / kLanes;
  const int terms = select(row < in_use, select(is_dq, slot_count(), part_count()), 0);
  const float factor = select(params.outputs == kDv, call.dropout_scale, call.scale);
  [loop] for (int column = thread % kLanes * kVec4; block.holds(row, column); column += kLanes * kVec4) {
    float4 total = 0;
    [loop] for (int term = 0; term < terms; ++term) total += sums[rows.offset(row + term * length, column)];
    store_vec4(result, block.format, block.offset(row, column), select(bool4(factor == 0), float4(0), total * factor));
  }
}
