#include "cpu/pass.hpp"

#include <algorithm>
#include <atomic>

#include "cpu/backend.hpp"
#include "cpu/float_mode.hpp"
#include "cpu/pool.hpp"

namespace anyattn::cpu {

void Pass::size_workspace(const Arena& common, const Arena& own) {
  common_bytes_ = common.used();
  own_bytes_ = own.used();
  workspace_bytes = kCacheLineBytes + common_bytes_ + own_bytes_ * setup_.threads;
}

void Pass::work_as(int thread, const Call& call, Share& share, std::byte* workspace) const {
  const FloatMode mode;
  setup_.routines.multiplier.begin();
  work(call, share, Arena(workspace), Arena(workspace + common_bytes_ + own_bytes_ * thread));
  setup_.routines.multiplier.end();
}

void Pass::run(const core::Buffers& buffers, const core::Launch& launch) const {
  const Call call(setup_.problem, buffers);
  std::byte* workspace = launch.workspace.pointer();
  workspace += -reinterpret_cast<uintptr_t>(workspace) % kCacheLineBytes;

  if (launch.thread_count > 0) {
    const int threads = std::min(launch.thread_count, setup_.threads);
    if (launch.thread_index >= threads) return;
    Share survey(threads);
    work_as(launch.thread_index, call, survey, workspace);
    Share share(threads, launch.thread_index, survey.offered_cost());
    work_as(launch.thread_index, call, share, workspace);
    return;
  }

  const int threads = std::min(num_threads(), setup_.threads);
  alignas(kCacheLineBytes) std::atomic<int64_t> tickets = 0;
  reset(Arena(workspace));
  run_on_pool(threads, [&](int thread) {
    Share share(threads, tickets);
    work_as(thread, call, share, workspace);
  });
}

}  // namespace anyattn::cpu
