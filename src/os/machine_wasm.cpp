// WebAssembly has one thread, and tells nothing of the processor.
#include "os/machine.hpp"

namespace anyattn::os {

// NOLINTNEXTLINE(modernize-use-string-view): Other systems read the name at run time.
std::string processor_name() { return "WebAssembly SIMD"; }

int64_t second_level_cache_bytes() { return kUsualSecondLevelCacheBytes; }

void give_process_affinity(std::thread::native_handle_type /*thread*/) {}

int available_cpus() { return 1; }

}  // namespace anyattn::os
