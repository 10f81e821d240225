#include "cpu/pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <mutex>

#include "cpu/machine.hpp"
#include "cpu/matrix.hpp"

namespace anyattn::cpu {
namespace {

// Long enough to catch the next of a run of calls, and short enough not to starve another library's threads.
constexpr std::chrono::microseconds kSpinTime{100};

class alignas(kCacheLineBytes) Worker {
 public:
  // Each worker wakes two others, which spares the caller a system call for each.
  void invite(const Job& job, Worker* first_child, Worker* second_child) {
    job_ = &job;
    first_child_ = first_child;
    second_child_ = second_child;
    state_ = State::invited;
  }

  void wake() {
    if (!is_asleep_) return;
    {
      const std::scoped_lock lock(mutex_);
    }
    woken_.notify_one();
  }

  void withdraw_invitation() {
    State expected = State::invited;
    state_.compare_exchange_strong(expected, State::idle);
  }

  [[nodiscard]] bool is_idle() const { return state_ == State::idle; }

  [[noreturn]] void serve(int index) {
    adopt_process_affinity();
    while (true) {
      await_invitation();
      State expected = State::invited;
      if (!state_.compare_exchange_strong(expected, State::working)) continue;
      if (first_child_ != nullptr) first_child_->wake();
      if (second_child_ != nullptr) second_child_->wake();
      (*job_)(index);
      state_ = State::idle;
    }
  }

 private:
  enum class State : uint8_t { idle, invited, working };

  void await_invitation() {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (state_ == State::invited) return;
      pause_briefly();
    }
    std::unique_lock lock(mutex_);
    is_asleep_ = true;
    // Woken too late for one job, it spins again and so is in time for the next.
    if (state_ != State::invited) woken_.wait(lock);
    is_asleep_ = false;
  }

  std::atomic<State> state_ = State::idle;
  std::atomic<bool> is_asleep_ = false;
  const Job* job_ = nullptr;
  Worker* first_child_ = nullptr;
  Worker* second_child_ = nullptr;
  std::mutex mutex_;
  std::condition_variable woken_;
};

class Pool {
 public:
  // Never destroyed, so that calls made while the process exits still work. A forked child has none of the threads,
  // and perhaps a held lock, so it abandons the pool for a new one.
  static Pool& instance() {
    static Pool* pool = [] {
      Pool* const first = new Pool;
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
      return first;
    }();
    return *pool;
  }

  void start(int threads) {
    if (started_ >= threads - 1) return;
    const std::scoped_lock turn(turn_);
    grow(threads - 1);
  }

  void run(int threads, const Job& job) {
    const std::scoped_lock turn(turn_);
    grow(threads - 1);
    const int helpers = std::min<int>(threads - 1, started_);
    const auto helper = [&](int thread) { return thread <= helpers ? &workers_[thread - 1] : nullptr; };
    // Children first: each must be invited by the time that its parent wakes it.
    for (int thread = helpers; thread > 0; --thread) {
      helper(thread)->invite(job, helper(2 * thread + 1), helper(2 * thread + 2));
    }
    for (int thread = 1; thread <= std::min(helpers, 2); ++thread) helper(thread)->wake();
    job(0);
    for (int thread = 1; thread <= helpers; ++thread) helper(thread)->withdraw_invitation();
    for (int thread = 1; thread <= helpers; ++thread) wait_until([&] { return helper(thread)->is_idle(); });
  }

 private:
  // If the system refuses a thread or its memory, the others do its work.
  void grow(int count) {
    while (started_ < count) {
      try {
        if (std::ssize(workers_) == started_) workers_.emplace_back();
        std::thread(&Worker::serve, &workers_.back(), started_ + 1).detach();
      } catch (const std::exception&) {
        return;
      }
      ++started_;
    }
  }

  std::mutex turn_;
  std::deque<Worker> workers_;
  std::atomic<int> started_ = 0;
};

}  // namespace

void run_on_pool(int threads, Job job) {
  if (threads > 1) {
    Pool::instance().run(threads, job);
  } else {
    job(0);
  }
}

void start_pool(int threads) { Pool::instance().start(threads); }

}  // namespace anyattn::cpu
