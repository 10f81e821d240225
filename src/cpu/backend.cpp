#include "cpu/backend.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <new>
#include <optional>

#include "core/error.hpp"
#include "cpu/append.hpp"
#include "cpu/kernel.hpp"
#include "cpu/machine.hpp"
#include "cpu/merge.hpp"
#include "cpu/scratch_cache.hpp"
#include "cpu/targets.hpp"
#include "cpu/tiling.hpp"

namespace anyattn::cpu {
namespace {

// 0 until they are set or first needed.
std::atomic<int> chosen_threads = 0;
std::atomic<int> default_threads = 0;

class Processor final : public core::Device {
 public:
  explicit Processor(const std::vector<Target>& targets) : best_routines_(*targets.front().routines) {
    name = "cpu";
    description = processor_name();
    is_host = true;
    for (const Target& target : targets) kernels.push_back(make_kernel(target));
  }

  void* allocate(uint64_t bytes) override { return allocate_aligned(bytes); }
  void free(void* handle) noexcept override { std::free(handle); }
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
  void append(const core::Append& append, void* /*stream*/) override { append_rows(append); }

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
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { default_threads = 0; });
  try {
    const std::optional<int> requested = threads_from_environment();
    return default_threads = requested ? std::min(*requested, kMostThreads) : available_cpus();
  } catch (const std::bad_alloc&) {
    return 1;  // the next call asks again
  }
}

}  // namespace anyattn::cpu
