#include "cpu/machine.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <thread>

namespace anyattn::cpu {
namespace {

#ifdef __linux__
using Affinity = std::array<cpu_set_t, 8>;  // one set holds only 1,024 CPUs

// The main thread's, since the calling thread may be pinned for reasons of its own.
std::optional<Affinity> process_affinity() {
  Affinity allowed{};
  if (sched_getaffinity(getpid(), sizeof allowed, allowed.data()) != 0) return std::nullopt;
  return allowed;
}
#endif

int cpus_by_affinity() {
#ifdef __linux__
  if (const auto allowed = process_affinity()) return CPU_COUNT_S(sizeof(Affinity), allowed->data());
#endif
  return static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));
}

// No limit reads "max" in version 2 of cgroups, and -1 in version 1.
std::optional<int> quota_of(const std::string& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream limit(group + "/cpu.max"); limit) {
    limit >> quota >> period;
  } else {
    std::ifstream(group + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(group + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min<int64_t>((quota - 1) / period + 1, INT32_MAX));
}

}  // namespace

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

int64_t second_level_cache_bytes() {
  constexpr int64_t kUsual = int64_t{512} << 10U;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return kUsual;
}

// Paths are strings here, since libstdc++'s path::operator/ can crash when memory runs out.
std::optional<int> cgroup_cpu_quota(const std::string& root) {
  std::optional<int> tightest;
  std::ifstream memberships(root + "/proc/self/cgroup");
  for (std::string id, controllers, name; std::getline(memberships, id, ':') &&
                                          std::getline(memberships, controllers, ':') &&
                                          std::getline(memberships, name);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string mount = root + (controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    // In a container the group itself may be mounted as the top, so every ancestor is tried.
    for (size_t end = name.size(); end != std::string::npos; end = name.rfind('/', end - 1)) {
      if (const auto quota = quota_of(mount + name.substr(0, end)))
        tightest = std::min(*quota, tightest.value_or(*quota));
      if (end == 0) break;
    }
  }
  return tightest;
}

void adopt_process_affinity() {
#ifdef __linux__
  if (const auto allowed = process_affinity()) sched_setaffinity(0, sizeof(Affinity), allowed->data());
#endif
}

int available_cpus() {
  static const std::optional<int> quota = cgroup_cpu_quota("");
  return std::min(cpus_by_affinity(), quota.value_or(INT32_MAX));
}

}  // namespace anyattn::cpu
