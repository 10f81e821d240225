#include "tests/metal/mock/threads.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "tests/metal/msl/runtime.h"

// swapcontext would make a system call at every barrier.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
switch_stack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

namespace anyattn {
namespace {

using msl::kExchangeBytes;
using msl::kSimdWidth;

constexpr size_t kMostThreads = 1024;
constexpr size_t kStackWords = (64 << 10) + 24;  // The odd part spreads the stacks over the cache's sets.
constexpr size_t kSavedRegisters = 6;

enum class Stop : uint8_t { simd_group, threadgroup, end };

struct Fiber {
  msl::Thread thread{};
  void* stack_pointer = nullptr;
  Stop stop = Stop::end;
  size_t threadgroup_bytes = 0;
  size_t exchanges = 0;
};

struct Machine {
  void (*kernel)() = nullptr;
  void* scheduler = nullptr;
  Fiber* running = nullptr;
  std::string fault;
  alignas(16) std::array<char, msl::kThreadgroupBytes> shared{};
  // There are two, since a lane may begin its next exchange before the others have read this one.
  alignas(16) std::array<std::array<char, kMostThreads * kExchangeBytes>, 2> exchanged{};
  std::unique_ptr<void*[]> stacks = std::make_unique_for_overwrite<void*[]>(kMostThreads * kStackWords);
} machine;

void stop_at(Stop stop) {
  machine.running->stop = stop;
  switch_stack(&machine.running->stack_pointer, machine.scheduler);
}

void start() {
  machine.kernel();
  stop_at(Stop::end);
}

Fiber fiber_for(const msl::Thread& thread) {
  void** entry = &machine.stacks[(thread.index + 1) * kStackWords - 2];  // It is aligned as if start() had been called.
  *entry = reinterpret_cast<void*>(&start);
  return {.thread = thread, .stack_pointer = static_cast<void*>(entry - kSavedRegisters)};
}

bool agree(std::span<const Fiber> fibers) {
  return std::ranges::all_of(fibers, [&](const Fiber& fiber) { return fiber.stop == fibers.front().stop; });
}

// Runs the lanes up to the next threadgroup barrier.
void run_simd_group(std::span<Fiber> lanes) {
  do {
    for (Fiber& lane : lanes) {
      if (!machine.fault.empty()) return;
      machine.running = &lane;
      switch_stack(&machine.scheduler, lane.stack_pointer);
    }
    if (machine.fault.empty() && !agree(lanes)) machine.fault = "only some lanes of a SIMD group reached a barrier";
  } while (lanes.front().stop == Stop::simd_group);
}

void run_group(std::span<Fiber> fibers) {
  machine.shared.fill(-1);  // These bits are NaN in every format, since Metal does not clear this memory.
  do {
    for (size_t first = 0; first < fibers.size(); first += kSimdWidth)
      run_simd_group(fibers.subspan(first, kSimdWidth));
    if (machine.fault.empty() && !agree(fibers)) machine.fault = "only some threads of a group reached a barrier";
  } while (machine.fault.empty() && fibers.front().stop != Stop::end);
}

}  // namespace

std::string mock::run_groups(void (*kernel)(), void* const* buffers, uint32_t groups, uint32_t threads) {
  if (threads % kSimdWidth != 0) return "the mock runs only whole SIMD groups";
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  machine.kernel = kernel;
  machine.fault.clear();
  std::vector<Fiber> fibers(threads);
  for (uint32_t group = 0; group < groups && machine.fault.empty(); ++group) {
    for (uint32_t index = 0; index < threads; ++index) fibers[index] = fiber_for({group, index, threads, buffers});
    if (group % 2 == 1) std::ranges::reverse(fibers);
    run_group(fibers);
  }
  return machine.fault;
}

const msl::Thread& msl::this_thread() { return machine.running->thread; }

void* msl::threadgroup_memory(size_t bytes) {
  size_t& used = machine.running->threadgroup_bytes;
  void* address = machine.shared.data() + used;
  used += (bytes + 15) / 16 * 16;
  if (used > kThreadgroupBytes) fault("the kernel needs more threadgroup memory than the device has");
  return address;
}

void msl::wait_for_threadgroup() { stop_at(Stop::threadgroup); }

const char* msl::exchange(const void* value, size_t bytes) {
  const uint32_t index = this_thread().index;
  char* slots = machine.exchanged[machine.running->exchanges++ % 2].data();
  std::copy_n(static_cast<const char*>(value), bytes, slots + index * kExchangeBytes);
  stop_at(Stop::simd_group);
  return slots + (index - index % kSimdWidth) * kExchangeBytes;
}

void msl::fault(const char* what) {
  machine.fault = what;
  stop_at(Stop::end);
  std::abort();  // The fiber is never resumed.
}

}  // namespace anyattn
