#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include "os/machine.hpp"

#ifdef __linux__
#include <dlfcn.h>
#include <link.h>
#include <sys/syscall.h>
#endif

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <thread>
#include <vector>

namespace anyattn::os {
namespace {

#ifdef __linux__
using Affinity = std::array<cpu_set_t, 8>;  // One set holds only 1,024 CPUs.

// Packages bring their own copies of OpenMP under names of their own, such as libgomp-a34b3233.so.1.
std::vector<std::string> openmp_libraries() {
  std::vector<std::string> paths;
  const auto visit = [](dl_phdr_info* library, size_t /*size*/, void* found) {
    const auto is_named = [&](const char* name) { return std::strstr(library->dlpi_name, name) != nullptr; };
    if (std::ranges::any_of(std::array{"/libgomp", "/libomp", "/libiomp"}, is_named)) {
      static_cast<std::vector<std::string>*>(found)->emplace_back(library->dlpi_name);
    }
    return 0;
  };
  dl_iterate_phdr(visit, &paths);
  return paths;
}

// OpenMP divides the CPUs that the process was given into places, and pins the main thread to the first. Where that is
// what `main_thread` holds, this adds the CPUs of all the places to `allowed`.
void add_openmp_places(void* library, const Affinity& main_thread, Affinity& allowed) {
  const auto count_places = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_num_places"));
  const auto count_cpus = reinterpret_cast<int (*)(int)>(dlsym(library, "omp_get_place_num_procs"));
  const auto list_cpus = reinterpret_cast<void (*)(int, int*)>(dlsym(library, "omp_get_place_proc_ids"));
  if (count_places == nullptr || count_cpus == nullptr || list_cpus == nullptr) return;
  Affinity places{};
  for (int place = 0; place < count_places(); ++place) {
    std::vector<int> cpus(count_cpus(place));
    list_cpus(place, cpus.data());
    for (const int cpu : cpus) CPU_SET_S(cpu, sizeof places, places.data());
    if (place == 0 && !CPU_EQUAL_S(sizeof places, places.data(), main_thread.data())) return;
  }
  CPU_OR_S(sizeof places, allowed.data(), allowed.data(), places.data());
}

// Gives the main thread's affinity as it was before OpenMP pinned it. The calling thread's would not do, since that
// thread may be pinned for reasons of its own.
std::optional<Affinity> process_affinity() {
  Affinity main_thread{};
  if (sched_getaffinity(getpid(), sizeof main_thread, main_thread.data()) != 0) return std::nullopt;
  const std::array asks_for_pinning = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"};
  if (std::ranges::none_of(asks_for_pinning, std::getenv)) return main_thread;
  Affinity allowed = main_thread;
  for (const std::string& path : openmp_libraries()) {
    void* const library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) continue;
    add_openmp_places(library, main_thread, allowed);
    dlclose(library);
  }
  return allowed;
}
#endif

int cpus_by_affinity() {
#ifdef __linux__
  if (const auto allowed = process_affinity()) return CPU_COUNT_S(sizeof(Affinity), allowed->data());
#endif
  return static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));
}

// A group without a limit has a quota of "max" in version 2 of cgroups, and of -1 in version 1.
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
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return kUsualSecondLevelCacheBytes;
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

void give_process_affinity([[maybe_unused]] std::thread::native_handle_type thread) {
#ifdef __linux__
  if (const auto allowed = process_affinity()) pthread_setaffinity_np(thread, sizeof(Affinity), allowed->data());
#endif
}

bool obtain_tile_registers() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

int available_cpus() {
  static const std::optional<int> quota = cgroup_cpu_quota("");
  return std::min(cpus_by_affinity(), quota.value_or(INT32_MAX));
}

}  // namespace anyattn::os
