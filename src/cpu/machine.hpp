// These ask the system about the processor, and about how many of its CPUs this process may use.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <optional>
#include <string>

namespace anyattn::cpu {

inline constexpr int64_t kUsualSecondLevelCacheBytes = int64_t{512} << 10U;

std::string processor_name();

int64_t second_level_cache_bytes();

// Counts the CPUs that affinity and the cgroup quota allow.
int available_cpus();

// Frees a new thread from the pinning that it inherited from the thread that started it.
void give_process_affinity(pthread_t thread);

// Gives the count in OMP_NUM_THREADS, by which launchers such as torchrun divide a machine among processes.
std::optional<int> threads_from_environment();

// Gives the tightest CPU quota on this process's cgroup and its ancestors, rounded up. `root` holds proc and sys.
std::optional<int> cgroup_cpu_quota(const std::string& root);

}  // namespace anyattn::cpu
