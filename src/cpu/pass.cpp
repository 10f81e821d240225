#include "cpu/pass.hpp"

#include <algorithm>
#include <atomic>
#include <optional>

#include "cpu/backend.hpp"
#include "cpu/float_mode.hpp"
#include "cpu/pool.hpp"

namespace anyattn::cpu {
namespace {

// Puts this thread in the modes that the routines need, for as long as it lives.
class KernelModes {
 public:
  explicit KernelModes(const Multiplier& multiplier) : multiplier_(multiplier) { multiplier_.begin(); }
  KernelModes(const KernelModes&) = delete;
  KernelModes& operator=(const KernelModes&) = delete;
  ~KernelModes() { multiplier_.end(); }

 private:
  const Multiplier& multiplier_;
  FloatMode float_mode_;
};

// The modes of the caller's thread during a run. Its stop request is the caller's code, so it gets their modes back.
class CallersThread {
 public:
  CallersThread(const Multiplier& multiplier, core::StopRequest stop)
      : multiplier_(multiplier), stop_(stop), modes_(std::in_place, multiplier) {}

  [[nodiscard]] core::StopRequest stop() { return {stop_ ? ask : nullptr, this}; }

 private:
  static int32_t ask(void* context) {
    CallersThread& self = *static_cast<CallersThread*>(context);
    self.modes_.reset();
    const bool answer = self.stop_();
    self.modes_.emplace(self.multiplier_);
    return answer ? 1 : 0;
  }

  const Multiplier& multiplier_;
  core::StopRequest stop_;
  std::optional<KernelModes> modes_;
};

}  // namespace

void Pass::size_workspace(const Arena& common, const Arena& own) {
  common_bytes_ = common.used();
  own_bytes_ = own.used();
  workspace_bytes = kCacheLineBytes + common_bytes_ + own_bytes_ * setup_.threads;
}

void Pass::work_as(int thread, const Call& call, Share& share, std::byte* workspace) const {
  work(call, share, Arena(workspace), Arena(workspace + common_bytes_ + own_bytes_ * thread));
}

void Pass::run(const core::Buffers& buffers, const core::Launch& launch) const {
  const Call call(setup_.problem, buffers);
  std::byte* workspace = launch.workspace.pointer();
  workspace += -reinterpret_cast<uintptr_t>(workspace) % kCacheLineBytes;
  CallersThread caller(setup_.routines.multiplier, launch.stop);

  if (launch.thread_count > 0) {
    const int threads = std::min(launch.thread_count, setup_.threads);
    if (launch.thread_index >= threads) return;
    const auto fixed_share = [&](int /*thread*/) {
      Share survey(threads);
      work_as(launch.thread_index, call, survey, workspace);
      Share share(threads, launch.thread_index, survey.offered_cost());
      work_as(launch.thread_index, call, share, workspace);
    };
    run_on_pool(1, fixed_share, caller.stop());
    return;
  }

  const int threads = std::min(num_threads(), setup_.threads);
  alignas(kCacheLineBytes) std::atomic<int64_t> tickets = 0;
  reset(Arena(workspace));
  const auto share_on_demand = [&](int thread) {
    std::optional<KernelModes> helpers_modes;
    if (thread > 0) helpers_modes.emplace(setup_.routines.multiplier);
    Share share(threads, tickets);
    work_as(thread, call, share, workspace);
  };
  run_on_pool(threads, share_on_demand, caller.stop());
}

}  // namespace anyattn::cpu
