#include "plans.hpp"

#include <anyattn/device.hpp>
#include <anyattn/operands.hpp>
#include <atomic>
#include <mutex>
#include <string>
#include <type_traits>
#include <unordered_map>

#include "fork.hpp"

namespace anyattn::python {
namespace {

// A growing cache has a new shape in every step, so the table is emptied when it has this many.
constexpr size_t kMostPlans = 256;

// A plan for many runs is slower to make. The layers of one decoding step stay below this count, and would not repay
// it.
constexpr uint64_t kManyRuns = 256;

// Kernels are chosen by whether an address is a multiple of this.
constexpr uintptr_t kVectorBytes = 16;

struct Entry {
  KeptPlan kept;
  uint64_t runs = 1;
};

struct Table {
  std::mutex mutex;
  std::unordered_map<std::string, Entry> plans;
};

std::atomic<uint64_t> made = 0;

// No table is ever destroyed, because a GPU's driver cannot be called in a forked child or while the process exits.
Table& table() {
  static auto* current = new Table;
  [[maybe_unused]] static const bool registered = on_fork([] { current = new Table; });
  return *current;
}

template <class Value>
void add(std::string& key, const Value& value) {
  static_assert(std::is_trivially_copyable_v<Value>);
  key.append(reinterpret_cast<const char*>(&value), sizeof value);
}

// The key has everything that planning reads.
std::string key_of(Place place, int32_t pass, anyattn_options options, const anyattn_operands& operands) {
  constexpr size_t kUsualBytes = 960;
  std::string key;
  key.reserve(kUsualBytes);
  add(key, place.cuda_index);
  add(key, place.is_host() ? anyattn_num_threads() : 0);
  add(key, pass);
  if (options.kernel != nullptr) key += options.kernel;
  key += '\0';
  options.kernel = nullptr;
  add(key, options);
  for (const detail::OperandTraits& operand : detail::kOperands) {
    anyattn_tensor tensor = operands.*operand.field;
    if (tensor.dtype == ANYATTN_NONE) continue;
    tensor.byte_offset = (reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset) % kVectorBytes;
    tensor.data = nullptr;
    add(key, operand.operand);
    add(key, tensor);
  }
  return key;
}

KeptPlan new_plan(Place place, int32_t pass, anyattn_options options, const anyattn_operands& operands, uint64_t runs) {
  options.expected_runs = runs;
  // A plan that names its count does not start the pool, which PyTorch's threads may make needless.
  if (place.is_host() && options.threads == 0) options.threads = anyattn_num_threads();
  anyattn_plan* created = nullptr;
  check(anyattn_plan_create(place.device().c(), pass, &options, &operands, &created));
  KeptPlan kept{.plan = {created, anyattn_plan_destroy}};
  anyattn_plan_info info{};
  info.size = sizeof info;
  check(anyattn_plan_get_info(created, &info));
  kept.workspace_bytes = info.workspace_bytes;
  ++made;
  return kept;
}

}  // namespace

KeptPlan plan_for(Place place, int32_t pass, const anyattn_options& options, const anyattn_operands& operands) {
  const std::string key = key_of(place, pass, options, operands);
  auto& [mutex, plans] = table();
  const std::scoped_lock lock(mutex);
  if (const auto found = plans.find(key); found != plans.end()) {
    Entry& entry = found->second;
    if (++entry.runs == kManyRuns && !place.is_host()) entry.kept = new_plan(place, pass, options, operands, kManyRuns);
    return entry.kept;
  }
  KeptPlan kept = new_plan(place, pass, options, operands, 1);
  if (plans.size() >= kMostPlans) plans.clear();
  plans.emplace(key, Entry{.kept = kept});
  return kept;
}

uint64_t plans_made() { return made; }

}  // namespace anyattn::python
