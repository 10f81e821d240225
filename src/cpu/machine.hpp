// What the system says about the processor, and about our share of it.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <optional>
#include <string>

namespace anyattn::cpu {

std::string processor_name();

int64_t second_level_cache_bytes();

// The CPUs that affinity and the cgroup quota allow.
int available_cpus();

// Frees a new thread from the pinning that it inherited from the thread that started it.
void give_process_affinity(pthread_t thread);

// The count in OMP_NUM_THREADS, by which launchers such as torchrun divide a machine among processes.
std::optional<int> threads_from_environment();

// The tightest CPU quota on this process's cgroup and its ancestors, rounded up. `root` holds proc and sys.
std::optional<int> cgroup_cpu_quota(const std::string& root);

}  // namespace anyattn::cpu
