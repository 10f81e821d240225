// These kernels run before forward's others. Backward leaves their work to the kernel of its row statistics.
#include "cuda/instance.cuh"
#include "cuda/passes/passes.hpp"
#include "cuda/tile/sequence.cuh"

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
    const int bad = __syncthreads_or(scan_pages(params, sequence, threadIdx.x, kThreads));
    if (threadIdx.x == 0) params.bad.pages[batch_index] = bad != 0 ? 1 : 0;
  }
};

}  // namespace

void zero_counters(const Counters& counters, Stream stream) {
  if (counters.count > 0) launch(entry_point_of<ZeroCounters>(), {1}, stream, counters);
}

void find_bad_indices(const Params& params, bool checks_pages, Stream stream) {
  launch(entry_point_of<FindBadIndices>(), {1 + (checks_pages ? params.batch : 0)}, stream, params);
}

}  // namespace anyattn::cuda
