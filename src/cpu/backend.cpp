// This implements the core's Device and Kernel for the CPU, on which a kernel is an instruction set.
#include "cpu/backend.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <new>
#include <optional>
#include <stdexcept>

#include "core/block_sizes.hpp"
#include "core/error.hpp"
#include "cpu/executable.hpp"
#include "cpu/pool.hpp"
#include "cpu/scratch_cache.hpp"
#include "cpu/targets.hpp"
#include "os/machine.hpp"
#include "os/process.hpp"

namespace anyattn::cpu {
namespace {

// These are 0 until they are set or first needed.
std::atomic<int> chosen_threads = 0;
std::atomic<int> default_threads = 0;

// Launchers such as torchrun divide a machine among processes by this variable. It may list a count for each level of
// nesting, and the first is the outermost.
std::optional<int> threads_from_environment() {
  const char* const text = std::getenv("OMP_NUM_THREADS");
  const int64_t count = text == nullptr ? 0 : std::strtoll(text, nullptr, 10);
  if (count <= 0) return std::nullopt;
  return static_cast<int>(std::min<int64_t>(count, INT32_MAX));
}

std::unique_ptr<core::Executable> prepare_pass(const Config& config) {
  switch (config.problem.pass) {
    case core::Pass::forward: return prepare_forward(config);
    case core::Pass::backward: return prepare_backward(config);
  }
  throw std::logic_error("unknown pass");
}

bool is_within_budget(const core::Executable& executable, Config config) {
  const uint64_t budget = budget_for_threads(config.problem);
  if (executable.workspace_bytes <= budget || config.threads <= 2) return true;
  config.threads = 2;
  return executable.workspace_bytes <= budget + prepare_pass(config)->workspace_bytes;
}

class TargetKernel final : public core::Kernel {
 public:
  explicit TargetKernel(const Target& target) : target_(target) {}

  [[nodiscard]] const char* name() const override { return target_.name; }

  [[nodiscard]] core::Support support() const override {
    using enum core::Feature;
    return {.passes = {core::Pass::forward, core::Pass::backward},
            .formats = target_.formats,
            .features = {mask,
                         bias,
                         bias_gradient,
                         softcap,
                         alibi,
                         sinks,
                         dropout,
                         varlen,
                         mixed_dtypes,
                         value_dim,
                         wide_heads,
                         lse_gradient,
                         deterministic,
                         paged,
                         batch_invariant,
                         mixed_formats,
                         mixed_bias,
                         scales,
                         key_indices,
                         key_ranges,
                         block_mask,
                         relative_bias,
                         relative_bias_gradient}};
  }

  [[nodiscard]] std::string objection(const core::Problem& problem) const override {
    return core::objection_to_blocks(problem, kQueryBlocks, kKeyBlocks);
  }

  // A narrow head leaves half of each tile empty. An invariant row's bits must not depend on the lengths.
  [[nodiscard]] bool defers(const core::Problem& problem) const override {
    constexpr int kNarrowDim = 16;
    if (target_.short_length == 0 || problem.has(core::Feature::batch_invariant)) return false;
    const int64_t queries = int64_t{problem.expected_q_len} * problem.group_size();
    return std::min<int64_t>(queries, problem.expected_kv_len) <= target_.short_length ||
           std::max(problem.head_dim, problem.value_dim) <= kNarrowDim;
  }

  [[nodiscard]] std::unique_ptr<core::Executable> prepare(const core::Problem& problem) const override {
    Config config = choose_config(problem, *target_.routines, problem.threads > 0 ? problem.threads : num_threads());
    std::unique_ptr<core::Executable> executable = prepare_pass(config);
    while (!is_within_budget(*executable, config)) {
      shrink_workspace(config);
      executable = prepare_pass(config);
    }
    // A caller who names a count may bring the threads too.
    if (problem.threads == 0) start_pool(config.threads);
    return executable;
  }

 private:
  Target target_;
};

class Processor final : public core::Device {
 public:
  explicit Processor(const std::vector<Target>& targets) : best_routines_(*targets.front().routines) {
    name = "cpu";
    description = os::processor_name();
    is_host = true;
    for (const Target& target : targets) kernels.push_back(std::make_unique<TargetKernel>(target));
  }

  void* allocate(uint64_t bytes) override { return allocate_aligned(bytes); }
  void free(void* handle) noexcept override { os::free_aligned(handle); }
  void upload(core::Buffer to, const void* host, uint64_t bytes) override { std::memcpy(to.pointer(), host, bytes); }
  void download(core::Buffer from, void* host, uint64_t bytes) override { std::memcpy(host, from.pointer(), bytes); }
  void synchronize(void* /*stream*/) override {}

  void with_scratch(uint64_t bytes, void* /*stream*/, const std::function<void(core::Buffer)>& work) override {
    scratch_.lend(bytes, work);
  }

  double time(void* stream, const std::function<void(void*)>& work) override {
    const auto start = std::chrono::steady_clock::now();
    work(stream);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  void merge(const core::Merge& merge, void* /*stream*/) override { merge_parts(merge, best_routines_); }
  void append(const core::Append& append, void* /*stream*/) override { append_rows(append, best_routines_); }

 private:
  const Routines& best_routines_;
  ScratchCache scratch_;
};

}  // namespace

core::Devices devices() { return {std::make_shared<Processor>(supported_targets())}; }

void set_num_threads(int threads) {
  if (threads < 0 || threads > kMostThreads) {
    core::refuse("threads is {}, but must be from 1 to {}, or 0 for the default", threads, kMostThreads);
  }
  chosen_threads = threads;
  default_threads = 0;
}

int num_threads() noexcept {
  if (const int chosen = chosen_threads; chosen > 0) return chosen;
  if (const int known = default_threads; known > 0) return known;
  // A forked child is often pinned to CPUs of its own.
  [[maybe_unused]] static const bool registered = os::on_fork([] { default_threads = 0; });
  try {
    const std::optional<int> requested = threads_from_environment();
    return default_threads = requested ? std::min(*requested, kMostThreads) : os::available_cpus();
  } catch (const std::bad_alloc&) {
    return 1;  // The next call asks again.
  }
}

}  // namespace anyattn::cpu
