#include "testkit/parallel.hpp"

#include <atomic>
#include <future>
#include <vector>

namespace anyattn::testkit {
namespace {

// Before main() the library's pool has its default size, which respects affinity and cgroup quotas.
const int kCores = num_threads();

// All loops share this count, so that an inner one takes the cores that an outer one has finished with.
std::atomic<int> idle_cores = kCores - 1;

bool take_core() {
  int idle = idle_cores.load();
  while (idle > 0 && !idle_cores.compare_exchange_weak(idle, idle - 1)) {
  }
  return idle > 0;
}

}  // namespace

int cores() { return kCores; }

bool compiles_in_parallel(const Device& device) {
  return device.name().starts_with("vulkan") && !device.description().ends_with("software");
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  std::atomic<int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto run = [&](int64_t item) {
    try {
      body(item);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
      next = count;
    }
  };
  const auto help = [&] {
    for (int64_t item = next++; item < count; item = next++) run(item);
    ++idle_cores;
  };

  std::vector<std::future<void>> helpers;
  for (int64_t item = next++; item < count; item = next++) {
    for (int64_t left = count - next; left > 0 && take_core(); --left) {
      helpers.push_back(std::async(std::launch::async, help));
    }
    run(item);
  }
  if (!helpers.empty()) {
    ++idle_cores;  // This thread only waits from here on.
    helpers.clear();
    --idle_cores;
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace anyattn::testkit
