// A kernel, since a memset could neither overlap its neighbours nor be a node of a LaunchGraph.
#include "cuda/instance.cuh"
#include "cuda/passes/passes.hpp"

namespace anyattn::cuda {
namespace {

struct ZeroCounters {
  static constexpr int kThreads = 32;
  static constexpr bool kStartsEarly = true;
  static constexpr int kBlocksPerSm = 1;

  ANYATTN_DEVICE static void run(unsigned* const& counters, const int& count) {
    ptx::let_next_kernel_start();
    ptx::await_earlier_kernels();
    if (threadIdx.x < count) counters[threadIdx.x] = 0;
  }
};

}  // namespace

void zero_counters(unsigned* counters, int count, Stream stream) {
  launch(entry_of<ZeroCounters>(), {1}, stream, counters, count);
}

}  // namespace anyattn::cuda
