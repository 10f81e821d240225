// These kernels run before forward's others. Backward leaves most of their work to the kernel of its row statistics.
#include "cuda/passes/passes.hpp"
#include "cuda/passes/warp_per_item.cuh"
#include "cuda/tile/mask_bits.cuh"

namespace anyattn::cuda {
namespace {

// A memset could neither overlap its neighbours nor be a node of a LaunchGraph.
struct ZeroCounters : DependentLaunch {
  static constexpr int kThreads = 32;
  static constexpr int kBlocksPerSm = 1;

  ANYATTN_DEVICE static void run(const Counters& counters) {
    ptx::wait_for_earlier_kernels();
    if (threadIdx.x < counters.count) counters.data[threadIdx.x] = 0;
  }
};

// The first block takes the offsets, and each later one the pages of a sequence.
struct FindBadIndices : DependentLaunch {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 4;

  ANYATTN_DEVICE static void run(const Params& params) {
    ptx::wait_for_earlier_kernels();
    if (blockIdx.x == 0) return record_bad_offsets(params);
    // Bad offsets make the whole call NaN, whatever this finds. They can only widen the range of pages up to the
    // table's.
    const int batch_index = blockIdx.x - 1;
    const Sequence sequence = sequence_by_lengths(params, batch_index, false);
    const int bad = __syncthreads_or(is_paged(params) && scan_pages(params, sequence, threadIdx.x, kThreads));
    if (threadIdx.x == 0) params.bad.sequences[batch_index] = bad != 0 ? 1 : 0;
  }
};

// A warp takes one list.
struct FindBadKeyIndices : WarpPerItem, DependentLaunch {
  ANYATTN_DEVICE static void run(const Params& params, const KeyIndices& indices, const core::Axes& lists) {
    const core::Axes list = item(lists);
    ptx::wait_for_earlier_kernels();
    if (list.batch >= lists.batch) return;
    const int batch_index = params.cu_seqlens_q.data == nullptr ? list.batch : batch_index_of_row(params, list.row);
    if (!is_in_batch(params, batch_index)) return;
    const Sequence sequence = sequence_by_lengths(params, batch_index, false);
    if (!rules::contains({0, sequence.band.rows}, list.row - sequence.q_begin)) return;
    const int keys = params.kv_lengths.data != nullptr ? read(params.kv_lengths, batch_index) : sequence.kv_span;
    bool bad = false;
#pragma unroll 8
    for (int column = lane_index(); column < indices.count; column += 32)
      bad |= rules::is_bad_key_index(static_cast<const int*>(indices.table.data)[index_of(indices.table, list, column)],
                                     keys);
    if (bad) params.bad.sequences[batch_index] = 1;
  }

  // Finds the last sequence that begins at or before the row.
  ANYATTN_DEVICE static int batch_index_of_row(const Params& params, int row) {
    int found = -1;
    for (int step = 1 << (31 - __clz(params.batch)); step > 0; step /= 2) {
      if (found + step < params.batch && read(params.cu_seqlens_q, found + step) <= row) found += step;
    }
    return found;
  }
};

// A warp takes one row of blocks.
struct FindBadBlocks : WarpPerItem, DependentLaunch {
  ANYATTN_DEVICE static void run(const Params& params, const core::Axes& extent) {
    const core::Axes row = item(whole_rows(extent));
    ptx::wait_for_earlier_kernels();
    if (row.batch >= extent.batch) return;
    const BlockMask& mask = params.block_mask;
    bool bad = false;
#pragma unroll 8
    for (int column = lane_index(); column < extent.column; column += 32)
      bad |= rules::is_bad_block(read_word(mask.blocks, row.batch, row.head, row.row, column), mask.pattern_count);
    if (!__any_sync(kWholeWarp, bad)) return;
    const int end = extent.batch == 1 ? params.batch : row.batch + 1;
    for (int batch_index = row.batch + lane_index(); batch_index < end; batch_index += 32)
      params.bad.sequences[batch_index] = 1;
  }
};

}  // namespace

void find_bad_blocks(const Params& params, const core::Axes& extent, Stream stream) {
  launch(entry_point_of<FindBadBlocks>(), FindBadBlocks::grid(whole_rows(extent)), stream, params, extent);
}

void find_bad_key_indices(const Params& params, const KeyIndices& indices, const core::Axes& extent, Stream stream) {
  if (params.batch == 0) return;
  launch(entry_point_of<FindBadKeyIndices>(), FindBadKeyIndices::grid(whole_rows(extent)), stream, params, indices,
         whole_rows(extent));
}

void zero_counters(const Counters& counters, Stream stream) {
  if (counters.count > 0) launch(entry_point_of<ZeroCounters>(), {1}, stream, counters);
}

void find_bad_indices(const Params& params, bool checks_sequences, Stream stream) {
  launch(entry_point_of<FindBadIndices>(), {1 + (checks_sequences ? params.batch : 0)}, stream, params);
}

}  // namespace anyattn::cuda
