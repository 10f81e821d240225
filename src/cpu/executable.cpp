#include "cpu/executable.hpp"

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
  explicit KernelModes(const GemmRoutines& gemm) : gemm_(gemm) { gemm_.begin(); }
  KernelModes(const KernelModes&) = delete;
  KernelModes& operator=(const KernelModes&) = delete;
  ~KernelModes() { gemm_.end(); }

 private:
  const GemmRoutines& gemm_;
  FloatMode float_mode_;
};

// Sets the modes of the caller's thread for a run. The stop request is the caller's code, so it gets their modes back.
class CallersThread {
 public:
  CallersThread(const GemmRoutines& gemm, core::StopRequest stop)
      : gemm_(gemm), stop_(stop), modes_(std::in_place, gemm) {}

  [[nodiscard]] core::StopRequest stop() { return {stop_ ? ask : nullptr, this}; }

 private:
  static int32_t ask(void* context) {
    CallersThread& self = *static_cast<CallersThread*>(context);
    self.modes_.reset();
    const bool answer = self.stop_();
    self.modes_.emplace(self.gemm_);
    return answer ? 1 : 0;
  }

  const GemmRoutines& gemm_;
  core::StopRequest stop_;
  std::optional<KernelModes> modes_;
};

}  // namespace

void Executable::set_sizes(const Arena& shared, const Arena& scratch) {
  block_q = config_.block_q;
  block_kv = config_.block_kv;
  shared_bytes_ = shared.used();
  scratch_bytes_ = scratch.used();
  workspace_bytes = kCacheLineBytes + shared_bytes_ + scratch_bytes_ * config_.threads;
}

void Executable::run(const core::Buffers& buffers, const core::Launch& launch) const {
  const Call call(config_, buffers);
  std::byte* workspace = launch.workspace.pointer();
  workspace += -reinterpret_cast<uintptr_t>(workspace) % kCacheLineBytes;
  const auto work_as = [&](int thread, Scheduler& scheduler) {
    work(call, scheduler, Arena(workspace), Arena(workspace + shared_bytes_ + scratch_bytes_ * thread));
  };
  CallersThread caller(call.routines.gemm, launch.stop);

  if (launch.thread_count > 0) {
    const int threads = std::min(launch.thread_count, call.threads);
    if (launch.thread_index >= threads) return;
    const auto work_statically = [&](int /*thread*/) {
      Scheduler dry_run(threads);
      work_as(launch.thread_index, dry_run);
      Scheduler scheduler(threads, launch.thread_index, dry_run.offered_cost());
      work_as(launch.thread_index, scheduler);
    };
    run_on_pool(1, work_statically, caller.stop());
    return;
  }

  const int threads = std::min(num_threads(), call.threads);
  alignas(kCacheLineBytes) std::atomic<int64_t> tickets = 0;
  reset(call, Arena(workspace));
  const auto work_dynamically = [&](int thread) {
    std::optional<KernelModes> helpers_modes;
    if (thread > 0) helpers_modes.emplace(call.routines.gemm);
    Scheduler scheduler(threads, tickets);
    work_as(thread, scheduler);
  };
  run_on_pool(threads, work_dynamically, caller.stop());
}

}  // namespace anyattn::cpu
