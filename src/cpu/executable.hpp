#pragma once

#include <cstddef>
#include <memory>

#include "core/backend.hpp"
#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/scheduler.hpp"

namespace anyattn::cpu {

// Runs either pass on the pool or on the caller's threads. The workspace begins with a part that all threads share,
// after which each has its own scratch.
class Executable : public core::Executable {
 public:
  void run(const core::Buffers& buffers, const core::Launch& launch) const final;

 protected:
  explicit Executable(const Config& config) : config_(config) {}

  // The arenas have counted the shared part and one thread's scratch.
  void set_sizes(const Arena& shared, const Arena& scratch);

 private:
  // This is called before the pool's threads start. Nothing can be called before the caller's threads do.
  virtual void reset(const Call& call, Arena shared) const = 0;

  virtual void work(const Call& call, Scheduler& scheduler, Arena shared, Arena scratch) const = 0;

  Config config_;
  size_t shared_bytes_ = 0;
  size_t scratch_bytes_ = 0;
};

// The constructor of a Shared lays out the shared part, and that of a Worker lays out a thread's scratch.
template <class Worker, class Shared>
class ExecutableOf final : public Executable {
 public:
  explicit ExecutableOf(const Config& config) : Executable(config) {
    const Call call(config, {});
    Scheduler dry_run(config.threads);
    Arena shared;
    Arena scratch;
    const Shared counted_shared(call, shared);
    const Worker counted_worker(call, dry_run, counted_shared, scratch);
    set_sizes(shared, scratch);
  }

 private:
  void reset(const Call& call, Arena shared) const override { Shared(call, shared).reset(); }

  void work(const Call& call, Scheduler& scheduler, Arena shared, Arena scratch) const override {
    Worker(call, scheduler, Shared(call, shared), scratch).run();
  }
};

std::unique_ptr<Executable> prepare_forward(const Config& config);
std::unique_ptr<Executable> prepare_backward(const Config& config);

}  // namespace anyattn::cpu
