#pragma once

#include <cstddef>
#include <memory>

#include "core/backend.hpp"
#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "cpu/share.hpp"
#include "cpu/tiling.hpp"

namespace anyattn::cpu {

// What forward and backward have in common: dividing the workspace, and running on our threads or the caller's.
class Pass : public core::Executable {
 public:
  void run(const core::Buffers& buffers, const core::Launch& launch) const final;

 protected:
  explicit Pass(const Setup& setup) : setup_(setup) {
    block_q = setup.block_q;
    block_kv = setup.block_kv;
  }

  [[nodiscard]] const Setup& setup() const { return setup_; }

  // The arenas have counted what all threads share, and what each needs for itself.
  void size_workspace(const Arena& common, const Arena& own);

 private:
  // Runs before the pool's threads start, but not before the caller's.
  virtual void reset(Arena common) const = 0;

  virtual void work(const Call& call, Share& share, Arena common, Arena own) const = 0;

  void work_as(int thread, const Call& call, Share& share, std::byte* workspace) const;

  Setup setup_;
  size_t common_bytes_ = 0;
  size_t own_bytes_ = 0;
};

// Both types lay themselves out in an Arena: a Worker in a thread's own scratch, and a Common in what all threads
// share.
template <class Worker, class Common>
class PassOf final : public Pass {
 public:
  explicit PassOf(const Setup& given) : Pass(given) {
    Arena common;
    Arena own;
    const Common counted_common(setup(), common);
    const Worker counted_own(setup(), own);
    size_workspace(common, own);
  }

 private:
  void reset(Arena common) const override { Common(setup(), common).reset(); }

  void work(const Call& call, Share& share, Arena common, Arena own) const override {
    Worker(setup(), own).run(call, share, Common(setup(), common));
  }
};

std::unique_ptr<Pass> prepare_forward(const Setup& setup);
std::unique_ptr<Pass> prepare_backward(const Setup& setup);

}  // namespace anyattn::cpu
