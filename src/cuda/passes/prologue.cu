// The prologue runs before a pass's other kernels. It zeroes the tile schedulers' counters, since a memset could
// neither overlap its neighbours nor be a node of a LaunchGraph, and it looks for bad offsets and pages.
#include "cuda/instance.cuh"
#include "cuda/passes/passes.hpp"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda {
namespace {

// It takes no Params, which a graph would have to copy in each run.
struct ZeroCounters {
  static constexpr int kThreads = 32;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kBlocksPerSm = 1;

  ANYATTN_DEVICE static void run(const Counters& counters) {
    ptx::launch_dependents();
    ptx::wait_for_earlier_kernels();
    if (blockIdx.x == 0 && threadIdx.x < counters.count) counters.data[threadIdx.x] = 0;
  }
};

// The first block takes the counters and the offsets, and each later one the pages of a sequence.
struct Prologue {
  static constexpr int kThreads = 256;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kBlocksPerSm = 4;

  ANYATTN_DEVICE static void run(const Params& params, const Counters& counters) {
    ZeroCounters::run(counters);
    if (blockIdx.x == 0) {
      if (params.bad.offsets != nullptr) record(params.bad.offsets, scan_offsets(params, threadIdx.x, kThreads));
      return;
    }
    // Bad offsets make the whole call NaN, whatever this finds. They can only widen the range of pages up to the
    // table's.
    const int batch_index = blockIdx.x - 1;
    const Sequence sequence = sequence_by_lengths(params, batch_index, false);
    record(params.bad.pages + batch_index, scan_pages(params, sequence, threadIdx.x, kThreads));
  }

  ANYATTN_DEVICE static void record(int* verdict, bool bad) {
    const bool any_bad = __syncthreads_or(bad) != 0;
    if (threadIdx.x == 0) *verdict = any_bad ? 1 : 0;
  }
};

}  // namespace

void zero_counters(const Counters& counters, Stream stream) {
  launch(entry_point_of<ZeroCounters>(), {1}, stream, counters);
}

void run_prologue(const Params& params, const Counters& counters, bool checks_pages, Stream stream) {
  launch(entry_point_of<Prologue>(), {1 + (checks_pages ? params.batch : 0)}, stream, params, counters);
}

}  // namespace anyattn::cuda
