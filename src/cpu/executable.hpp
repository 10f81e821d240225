#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>

#include "cpu/arena.hpp"
#include "cpu/backend.hpp"
#include "cpu/call.hpp"
#include "cpu/float_mode.hpp"
#include "cpu/pool.hpp"
#include "cpu/scheduler.hpp"
#include "cpu/tile_mask.hpp"

namespace anyattn::cpu {

// Puts this thread in the modes that the routines need, for as long as it lives.
class KernelModes {
 public:
  explicit KernelModes(const GemmRoutines& gemm) : gemm_(gemm) { gemm_.begin(); }
  ~KernelModes() { gemm_.end(); }

 private:
  const GemmRoutines& gemm_;
  FloatMode float_mode_;
};

// Runs a pass on the pool, on a team, or as one of the caller's shares. The workspace begins with the tile mask, and a
// part that all threads share, which the constructor of a Shared lays out. Each thread then has its own scratch, which
// the constructor of a Worker lays out.
template <class Worker, class Shared>
class Executable final : public core::Executable {
 public:
  explicit Executable(const Config& config) : config_(config), tile_layout_(TileMask::layout_for(config.problem)) {
    const Call call(config, {});
    Scheduler dry_run(config.threads);
    Arena shared;
    Arena scratch;
    const Shared counted_shared(call, shared);
    const Worker counted_worker(call, dry_run, counted_shared, scratch);
    if (tile_layout_) tile_bytes_ = round_up(tile_layout_.element_count(), kCacheLineBytes);
    shared_bytes_ = shared.used();
    scratch_bytes_ = scratch.used();
    block_q = config.block_q;
    block_kv = config.block_kv;
    workspace_bytes = kCacheLineBytes + tile_bytes_ + shared_bytes_ + scratch_bytes_ * config.threads;
  }

  void run(const core::Buffers& buffers, const core::Launch& launch) const override {
    Call call(config_, buffers);
    std::byte* workspace = launch.workspace.pointer();
    workspace += -reinterpret_cast<uintptr_t>(workspace) % kCacheLineBytes;
    if (tile_layout_) call.tile_flags = {tile_layout_, workspace};
    workspace += tile_bytes_;

    // The stop request is the caller's code, so it runs in the caller's modes.
    std::optional<KernelModes> modes(std::in_place, call.routines.gemm);
    const auto ask = [&] {
      modes.reset();
      const bool answer = launch.stop();
      modes.emplace(call.routines.gemm);
      return answer;
    };
    const core::StopRequest stop = launch.stop ? core::StopRequest(std::cref(ask)) : nullptr;
    if (launch.thread_count > 0) {
      run_statically(call, workspace, launch.thread_index, std::min(launch.thread_count, call.threads), stop);
    } else {
      const int threads = launch.team.run == nullptr ? std::min(num_threads(), call.threads) : call.threads;
      run_dynamically(call, workspace, threads, launch.team, stop);
    }
  }

 private:
  // Does the part of one of the caller's threads. Nothing can run before those do, so the shared part is not reset.
  void run_statically(const Call& call, std::byte* workspace, int thread, int threads,
                      const core::StopRequest& stop) const {
    if (thread >= threads) return;
    TileMask::forget(call);
    const auto job = [&](int /*pool_thread*/) {
      Scheduler dry_run(threads);
      work(call, workspace, thread, dry_run);
      Scheduler scheduler(threads, thread, dry_run.offered_cost());
      work(call, workspace, thread, scheduler);
    };
    run_on_pool(1, std::cref(job), stop);
  }

  void run_dynamically(const Call& call, std::byte* workspace, int threads, const core::Team& team,
                       const core::StopRequest& stop) const {
    if (tile_layout_) std::memset(call.tile_flags.data, 0, static_cast<size_t>(tile_bytes_));
    Arena arena(workspace);
    const Shared shared(call, arena);
    shared.reset();
    alignas(kCacheLineBytes) std::atomic<int64_t> tickets = 0;
    const auto job = [&](int thread) {
      std::optional<KernelModes> helpers_modes;
      if (thread > 0) helpers_modes.emplace(call.routines.gemm);
      Scheduler scheduler(threads, tickets, call.grain);
      work(call, workspace, thread, scheduler);
    };
    if (team.run != nullptr && threads > 1) {
      run_on_team(team, threads, std::cref(job), stop);
    } else {
      run_on_pool(threads, std::cref(job), stop);
    }
    shared.finish();
  }

  void work(const Call& call, std::byte* workspace, int thread, Scheduler& scheduler) const {
    Arena shared(workspace);
    Arena scratch(workspace + shared_bytes_ + scratch_bytes_ * thread);
    Worker(call, scheduler, Shared(call, shared), scratch).run();
  }

  Config config_;
  core::TensorLayout tile_layout_;
  uint64_t tile_bytes_ = 0;
  uint64_t shared_bytes_ = 0;
  uint64_t scratch_bytes_ = 0;
};

std::unique_ptr<core::Executable> prepare_forward(const Config& config);
std::unique_ptr<core::Executable> prepare_backward(const Config& config);

}  // namespace anyattn::cpu
