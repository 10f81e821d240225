// The process has one pool of threads.
#pragma once

#include <thread>

#include "core/backend.hpp"

namespace anyattn::cpu {

// Borrows a callable, so that handing it to the pool allocates nothing.
class Job {
 public:
  template <class Function>
  Job(const Function& function)  // NOLINT(google-explicit-constructor)
      : function_(&function),
        call_([](const void* erased, int thread) { (*static_cast<const Function*>(erased))(thread); }) {}

  void operator()(int thread) const { call_(function_, thread); }

 private:
  const void* function_;
  void (*call_)(const void*, int);
};

// Calls job(0) here, and job(i) for each i below `threads` whose thread wakes before that call returns. So the job must
// deal out its work on demand, and a short one never waits for a thread to wake.
//
// The pool helps one caller at a time. Another works alone meanwhile, and takes the pool at a checkpoint once it is
// free.
//
// A job that runs for long asks `stop` on this thread, ten times a second. If it says so, every thread leaves the job
// at its next checkpoint, and this throws ANYATTN_INTERRUPTED.
void run_on_pool(int threads, Job job, core::StopRequest stop = {});

// A job calls this at least every few milliseconds. It throws to leave a job that has been stopped.
void checkpoint();

// Starts now the threads that run_on_pool would start on first use.
void start_pool(int threads);

inline void pause_briefly() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins and then yields, so the condition should be one that a running thread is about to meet.
template <class Condition>
void wait_until(const Condition& condition) {
  constexpr int kSpins = 1000;
  for (int spin = 0; spin < kSpins; ++spin) {
    if (condition()) return;
    pause_briefly();
  }
  while (!condition()) std::this_thread::yield();
}

}  // namespace anyattn::cpu
