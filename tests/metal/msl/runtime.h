// MSL that was compiled for the host needs these of the mock that runs it.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace anyattn::msl {

inline constexpr uint32_t kSimdWidth = 32;
inline constexpr size_t kBuffers = 31;
inline constexpr size_t kThreadgroupBytes = 32 << 10;
inline constexpr size_t kExchangeBytes = 32;

struct Thread {
  uint32_t group;
  uint32_t index;
  uint32_t group_size;
  void* const* buffers;
};

// All of these but the last concern the thread that is running.
const Thread& this_thread();
void* threadgroup_memory(size_t bytes);
void wait_for_threadgroup();
// Waits for the SIMD group, and gives what each of its lanes passed, kExchangeBytes apart.
const char* exchange(const void* value, size_t bytes);
[[noreturn]] void fault(const char* what);

// This may be called only while a kernel is loading.
uint32_t function_constant(uint32_t index);

}  // namespace anyattn::msl
