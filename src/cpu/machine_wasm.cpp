// WebAssembly has one thread, and tells nothing of the processor.
#include "cpu/machine.hpp"

namespace anyattn::cpu {

// NOLINTNEXTLINE(modernize-use-string-view): Other systems read the name at run time.
std::string processor_name() { return "WebAssembly SIMD"; }

int64_t second_level_cache_bytes() { return kUsualSecondLevelCacheBytes; }

void give_process_affinity(pthread_t /*thread*/) {}

std::optional<int> threads_from_environment() { return std::nullopt; }

int available_cpus() { return 1; }

}  // namespace anyattn::cpu
