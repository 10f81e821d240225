#include "shader/verdicts.hpp"

#include <algorithm>
#include <bit>

#include "drivers/fork.hpp"

namespace anyattn::shader {

Variant variant_of(const core::Problem& problem) {
  const unsigned widest = std::clamp(std::max(problem.head_dim, problem.value_dim), 32, 256);
  return {problem.pass, problem.compute_type, static_cast<int>(std::bit_ceil(widest))};
}

std::string Verdicts::fault(const Variant& variant) {
  drivers::require_unforked();
  std::unique_lock lock(mutex_);
  if (!fault_.empty() || passed_.contains(variant)) return fault_;
  lock.unlock();  // A test compiles pipelines, which can take seconds.
  const std::string found = test_(variant);
  lock.lock();
  if (found.empty()) passed_.insert(variant);
  if (fault_.empty()) fault_ = found;
  return fault_;
}

bool Verdicts::has_fault() {
  drivers::require_unforked();
  const std::scoped_lock lock(mutex_);
  return !fault_.empty();
}

}  // namespace anyattn::shader
