#include "cpu/pool.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <utility>

#include "core/error.hpp"
#include "cpu/matrix.hpp"
#include "os/machine.hpp"
#include "os/process.hpp"

namespace anyattn::cpu {
namespace {

// This is long enough to catch the next of a run of calls, and short enough not to starve another library's threads.
constexpr std::chrono::microseconds kSpinTime{100};
// Asking whether to stop can be slow, as when it waits for Python's lock.
constexpr std::chrono::milliseconds kTimeBetweenQuestions{100};
constexpr unsigned kCheckpointsPerClockReading = 8;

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
  // The pool is never destroyed, so that calls made while the process exits still work. A forked child has none of the
  // threads, and perhaps a held lock, so it abandons the pool for a new one.
  static Pool& instance() {
    static Pool* pool = [] {
      Pool* const first = new Pool;
      os::on_fork([] { pool = new Pool; });
      return first;
    }();
    return *pool;
  }

  // Whoever gets true has the pool until they call give_back.
  bool try_take() { return !is_taken_.load(std::memory_order_relaxed) && !is_taken_.exchange(true); }
  void give_back() { is_taken_ = false; }

  void start(int threads) {
    if (started_ >= threads - 1 || !try_take()) return;
    grow(threads - 1);
    give_back();
  }

  void invite(int threads, const Job& job) {
    grow(threads - 1);
    helpers_ = std::min<int>(threads - 1, started_);
    // Children come first, since each must be invited by the time that its parent wakes it.
    for (int thread = helpers_; thread > 0; --thread) {
      helper(thread)->invite(job, helper(2 * thread + 1), helper(2 * thread + 2));
    }
    for (int thread = 1; thread <= std::min(helpers_, 2); ++thread) helper(thread)->wake();
  }

  // Waits for the helpers that have begun, for as long as `keeps_waiting` returns true.
  template <class Condition>
  void dismiss(const Condition& keeps_waiting) {
    for (int thread = 1; thread <= helpers_; ++thread) helper(thread)->withdraw_invitation();
    for (int thread = 1; thread <= helpers_; ++thread) {
      wait_until([&] { return helper(thread)->is_idle() || !keeps_waiting(); });
    }
  }

 private:
  Worker* helper(int thread) { return thread <= helpers_ ? &workers_[thread - 1] : nullptr; }

  // If the system refuses a thread or its memory, the others do its work.
  void grow(int count) {
    try {
      while (started_ < count) {
        if (std::ssize(workers_) == started_) workers_.emplace_back();
        std::thread thread(&Worker::serve, &workers_.back(), started_ + 1);
        const auto handle = thread.native_handle();
        thread.detach();
        ++started_;
        os::give_process_affinity(handle);
      }
    } catch (const std::exception&) {
      return;
    }
  }

  std::atomic<bool> is_taken_ = false;
  std::deque<Worker> workers_;
  std::atomic<int> started_ = 0;
  int helpers_ = 0;
};

class Run;

// Each thread records here what it is working on.
struct Assignment {
  Run* run = nullptr;
  int thread = 0;
};

thread_local Assignment assignment;

// A Run is one call of run_on_pool or run_on_team.
class Run {
 public:
  Run(int threads, const Job& job, const core::StopRequest& stop) : threads_(threads), job_(job), stop_(stop) {}

  void lead() {
    recruit();
    work(0);
    if (pool_ != nullptr) {
      pool_->dismiss([&] { return keeps_waiting(); });
      pool_->give_back();
    }
    report_stop();
  }

  void lead(const core::Team& team) {
    pool_ = &Pool::instance();  // It is not taken. Holding it keeps recruit() from doing so, and shows a fork.
    leader_ = std::this_thread::get_id();
    team.run(team.context, [](void* run) noexcept { static_cast<Run*>(run)->join_team(); }, this);
    if (!has_led_) work(0);
    report_stop();
  }

  void checkpoint(int thread) {
    if (thread == 0) {
      recruit();
      ask_when_due();
    }
    if (is_stopped_.load(std::memory_order_relaxed)) throw Stopped();
  }

 private:
  // A checkpoint throws this, and work() catches it.
  struct Stopped : std::exception {};

  void work(int thread) {
    // The stop request may make a call of its own on this thread.
    const Assignment outer = std::exchange(assignment, {this, thread});
    try {
      job_(thread);
    } catch (const Stopped&) {  // NOLINT(bugprone-empty-catch): The caller's thread reports it.
    }
    assignment = outer;
  }

  // The leader waits here and not in the team's own barrier, where it could not ask whether to stop.
  void join_team() {
    if (std::this_thread::get_id() != leader_) {
      if (const int thread = ++arrivals_; thread < threads_) work(thread);
      ++departures_;
    } else if (!std::exchange(has_led_, true)) {
      work(0);
      wait_until([&] {
        const int departed = departures_;
        return departed == arrivals_ || !keeps_waiting();
      });
    }
  }

  bool keeps_waiting() {
    ask_when_due();
    return pool_ == &Pool::instance();
  }

  void report_stop() const {
    if (is_stopped_) throw Error(ANYATTN_INTERRUPTED, "the call was interrupted, so its outputs are incomplete");
  }

  void recruit() {
    if (threads_ <= 1 || pool_ != nullptr || !Pool::instance().try_take()) return;
    pool_ = &Pool::instance();
    pool_->invite(threads_, helpers_job_);
  }

  void ask_when_due() {
    if (!stop_ || ++checkpoints_ % kCheckpointsPerClockReading != 0 || is_stopped_) return;
    const auto now = std::chrono::steady_clock::now();
    if (next_question_ && now < *next_question_) return;
    // A request that forks leaves the child without the helpers and their work.
    if (next_question_) is_stopped_ = stop_() || (pool_ != nullptr && pool_ != &Pool::instance());
    next_question_ = std::chrono::steady_clock::now() + kTimeBetweenQuestions;
  }

  int threads_;
  const Job& job_;
  const Job helpers_job_ = [this](int thread) { work(thread); };
  const core::StopRequest& stop_;
  std::atomic<bool> is_stopped_ = false;

  // These serve a team. The counts leave out its leader, and lie apart from what every checkpoint reads.
  std::thread::id leader_;
  alignas(kCacheLineBytes) std::atomic<int> arrivals_ = 0;
  alignas(kCacheLineBytes) std::atomic<int> departures_ = 0;

  // Only the caller's thread uses these.
  alignas(kCacheLineBytes) Pool* pool_ = nullptr;
  bool has_led_ = false;
  unsigned checkpoints_ = 0;
  std::optional<std::chrono::steady_clock::time_point> next_question_;
};

}  // namespace

void run_on_pool(int threads, const Job& job, const core::StopRequest& stop) { Run(threads, job, stop).lead(); }

void run_on_team(const core::Team& team, int threads, const Job& job, const core::StopRequest& stop) {
  Run(threads, job, stop).lead(team);
}

void checkpoint() {
  if (const auto [run, thread] = assignment; run != nullptr) run->checkpoint(thread);
}

void start_pool(int threads) { Pool::instance().start(threads); }

}  // namespace anyattn::cpu
