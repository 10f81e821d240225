// The process has one pool of threads. A job runs on it, or on a team that the caller lends.
#pragma once

#include <functional>
#include <thread>

#include "core/backend.hpp"
#include "cpu/architecture.hpp"

namespace anyattn::cpu {

// A job that is made from std::cref of a callable allocates nothing.
using Job = std::function<void(int thread)>;

// Calls job(0) here, and job(i) for each i below `threads` whose thread wakes before that call returns. So the job must
// deal out its work on demand, and a short one never waits for a thread to wake.
//
// The pool helps one caller at a time. Another works alone meanwhile, and takes the pool at a checkpoint once it is
// free.
//
// A job that runs for long asks `stop` on this thread, ten times a second. If it says so, every thread leaves the job
// at its next checkpoint, and this throws ANYATTN_INTERRUPTED.
void run_on_pool(int threads, const Job& job, const core::StopRequest& stop = {});

// Does the same on the caller's team. This thread is number 0, and the others are numbered as they arrive.
void run_on_team(const core::Team& team, int threads, const Job& job, const core::StopRequest& stop = {});

// A job calls this at least every few milliseconds. It throws to leave a job that has been stopped.
void checkpoint();

// Starts now the threads that run_on_pool would start on first use.
void start_pool(int threads);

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
