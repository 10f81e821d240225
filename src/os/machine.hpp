// These ask the system about the processor, and about how many of its CPUs this process may use.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <thread>

namespace anyattn::os {

inline constexpr int64_t kUsualSecondLevelCacheBytes = int64_t{512} << 10U;

std::string processor_name();

int64_t second_level_cache_bytes();

// Counts the CPUs that affinity and the cgroup quota allow.
int available_cpus();

// Frees a new thread from the pinning that it inherited from the thread that started it.
void give_process_affinity(std::thread::native_handle_type thread);

// Asks for the use of AMX's tile registers, which the system may refuse.
bool obtain_tile_registers();

// Gives the tightest CPU quota on this process's cgroup and its ancestors, rounded up. `root` holds proc and sys.
// Only the POSIX file defines it.
std::optional<int> cgroup_cpu_quota(const std::string& root);

}  // namespace anyattn::os
