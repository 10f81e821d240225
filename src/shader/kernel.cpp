#include "shader/kernel.hpp"

#include <algorithm>
#include <future>
#include <utility>

#include "core/rounding.hpp"
#include "drivers/fork.hpp"
#include "rules/formats.h"
#include "shader/families/mixed.hpp"

namespace anyattn::shader {
namespace {

class ShaderExecutable final : public core::Executable {
 public:
  ShaderExecutable(Queue& queue, Schedule schedule) : queue_(queue), schedule_(std::move(schedule)) {
    queue.compile(schedule_);
    block_q = schedule_.block_q;
    block_kv = schedule_.block_kv;
    workspace_bytes = schedule_.workspace_bytes;
  }

  void run(const core::Buffers& buffers, const core::Launch& launch) const override {
    std::array<core::Buffer, kWorkspaceBuffer + 1> all;
    std::ranges::copy(buffers.values, all.begin());
    all[kWorkspaceBuffer] = launch.workspace;
    queue_.run(schedule_, all, launch.stream);
  }

 private:
  Queue& queue_;
  Schedule schedule_;
};

}  // namespace

ShaderKernel::ShaderKernel(Queue& queue, const Family& family, drivers::Capabilities device, const ShaderKernel* decode,
                           Test test)
    : queue_(queue), family_(family), device_(std::move(device)), decode_(decode), test_(std::move(test)) {}

std::string ShaderKernel::objection(const core::Problem& problem) const {
  const std::string reason = own_objection(problem);
  return &in_use() == this ? reason : fallback_->own_objection(problem);
}

std::string ShaderKernel::own_objection(const core::Problem& problem) const {
  std::string reason = family_.objection(problem, device_);
  if (!reason.empty()) return reason;
  // The problem's own pipelines compile while the test compiles and runs its own.
  const Variant variant = variant_of(problem);
  std::vector<std::future<void>> compiling;
  if (awaits_test(variant) && problem[core::Operand::q].element_count() > 0) {
    compiling = queue_.start_compiling(family_.plan(problem, device_, may_mix(problem)));
  }
  std::string found = fault(variant);
  if (found.empty()) std::ranges::for_each(compiling, &std::future<void>::get);
  return found;
}

bool ShaderKernel::is_outdone(const core::Problem& problem) const {
  return rival_ != nullptr && problem.block_q == 0 && problem.block_kv == 0 &&
         family_.objection(problem, device_).empty() && rival_->in_use().beats_decode(problem) &&
         rival_->objection(problem).empty();
}

bool ShaderKernel::beats_decode(const core::Problem& problem) const {
  return core::unsupported_part(family_.support, problem).empty() && family_.objection(problem, device_).empty() &&
         family_.beats_decode(problem, device_);
}

// Another thread's test may have failed since this problem was accepted, so the fallback is asked afresh.
std::unique_ptr<core::Executable> ShaderKernel::prepare(const core::Problem& problem) const {
  const bool falls_back = &in_use() != this && fallback_->own_objection(problem).empty();
  const bool mixes = may_mix(problem) && decode_->fault(decode_->variant_of(problem)).empty();
  return std::make_unique<ShaderExecutable>(queue_,
                                            family_.plan(problem, falls_back ? fallback_->device_ : device_, mixes));
}

std::string ShaderKernel::fault(const Variant& variant) const {
  drivers::require_unforked();
  std::unique_lock lock(mutex_);
  if (!fault_.empty() || passed_.contains(variant)) return fault_;
  std::mutex& of_variant = testing_[variant];
  lock.unlock();  // A test compiles pipelines, which can take seconds.
  const std::scoped_lock testing(of_variant);
  const std::string found = awaits_test(variant) ? test_(device_, variant) : "";
  lock.lock();
  if (found.empty()) passed_.insert(variant);
  if (fault_.empty()) fault_ = found;
  return fault_;
}

Variant ShaderKernel::variant_of(const core::Problem& problem) const {
  const int unit = is_quantised(problem) ? rules::kBlockElements : 16;
  return {.pass = problem.pass,
          .dtype = problem.compute_type,
          .head_dim = round_up(problem.head_dim, unit),
          .value_dim = round_up(problem.value_dim, unit),
          .is_quantised = is_quantised(problem),
          .block_q = family_.tile_height == nullptr ? 0 : family_.tile_height(problem, device_)};
}

bool ShaderKernel::may_mix(const core::Problem& problem) const {
  return decode_ != nullptr && may_be_mixed_batch(problem);
}

bool ShaderKernel::has_failed() const {
  drivers::require_unforked();
  const std::scoped_lock lock(mutex_);
  return !fault_.empty();
}

bool ShaderKernel::awaits_test(const Variant& variant) const {
  drivers::require_unforked();
  const std::scoped_lock lock(mutex_);
  return fault_.empty() && !passed_.contains(variant);
}

}  // namespace anyattn::shader
