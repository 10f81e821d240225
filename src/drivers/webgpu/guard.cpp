#include "drivers/webgpu/guard.hpp"

#include <pthread.h>
#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <exception>
#include <memory>
#include <mutex>
#include <utility>

#include "core/error.hpp"

namespace anyattn::drivers::webgpu {
namespace {

// wgpu's shader compiler recurses, and macOS would give a thread only 512 KiB.
constexpr size_t kStackBytes = 8 << 20;

using SignalHandler = void (*)(int, siginfo_t*, void*);

// SIGABRT is handled for as long as any of these objects lives.
class AbortHandling {
 public:
  explicit AbortHandling(SignalHandler handler) : handler_(handler) {
    const std::scoped_lock lock(mutex);
    if (users++ > 0) return;
    struct sigaction ours{};
    ours.sa_sigaction = handler;
    ours.sa_flags = SA_SIGINFO;
    sigaction(SIGABRT, &ours, &previous);
  }
  AbortHandling(const AbortHandling&) = delete;
  AbortHandling& operator=(const AbortHandling&) = delete;

  // A handler that the program has set meanwhile stays.
  ~AbortHandling() {
    const std::scoped_lock lock(mutex);
    if (--users > 0) return;
    struct sigaction current{};
    sigaction(SIGABRT, nullptr, &current);
    if (current.sa_sigaction == handler_) sigaction(SIGABRT, &previous, nullptr);
  }

  // The handler calls this. The signal comes again once the handler returns.
  static void pass_on() {
    const struct sigaction theirs = std::exchange(previous, {});  // Their handler may pass the signal back.
    sigaction(SIGABRT, &theirs, nullptr);
    raise(SIGABRT);
  }

 private:
  static inline std::mutex mutex;
  static inline int users = 0;
  static inline struct sigaction previous{};

  SignalHandler handler_;
};

class Thread {
 public:
  Thread() {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, kStackBytes);
    const int error = pthread_create(&handle_, &attributes, serve, this);
    pthread_attr_destroy(&attributes);
    if (error != 0) throw core::Error(ANYATTN_OUT_OF_MEMORY, "the host cannot start a thread for WebGPU");
  }

  bool survives(const std::function<void()>& work) {
    if (current == this) {
      work();
      return true;
    }
    const AbortHandling handling(on_abort);
    std::unique_lock lock(mutex_);
    if (state_ == State::aborted) return false;
    work_ = &work;
    state_ = State::working;
    changed_.notify_one();
    changed_.wait(lock, [&] { return state_ != State::working; });
    if (thrown_) std::rethrow_exception(std::exchange(thrown_, nullptr));
    return state_ != State::aborted;
  }

  // Returns false for a thread that has aborted, which never ends.
  bool ends() {
    std::unique_lock lock(mutex_);
    if (state_ == State::aborted) return false;
    state_ = State::ending;
    lock.unlock();
    changed_.notify_one();
    pthread_join(handle_, nullptr);
    return true;
  }

 private:
  enum class State : uint8_t { idle, working, aborted, ending };

  static void* serve(void* thread) {
    current = static_cast<Thread*>(thread);
    while (const std::function<void()>* work = current->next_work()) {
      try {
        (*work)();
      } catch (...) {
        current->thrown_ = std::current_exception();
      }
      current->report(State::idle);
    }
    return nullptr;
  }

  // abort() ends the process only if this returns. A signal that comes from kill() is no abort of this thread's.
  static void on_abort(int /*signal*/, siginfo_t* cause, void* /*context*/) {
    if (current == nullptr || cause->si_code == SI_USER) {
      AbortHandling::pass_on();
      return;
    }
    current->report(State::aborted);
    while (true) pause();
  }

  const std::function<void()>* next_work() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return state_ != State::idle; });
    return state_ == State::working ? work_ : nullptr;
  }

  void report(State state) {
    std::unique_lock lock(mutex_);
    state_ = state;
    lock.unlock();
    changed_.notify_one();
  }

  static inline thread_local Thread* current = nullptr;

  pthread_t handle_{};
  std::mutex mutex_;
  std::condition_variable changed_;
  State state_ = State::idle;
  const std::function<void()>* work_ = nullptr;
  std::exception_ptr thrown_;
};

}  // namespace

AbortGuard new_abort_guard() {
  const std::shared_ptr<Thread> thread(new Thread, [](Thread* unused) {
    if (unused->ends()) delete unused;
  });
  return [thread](const std::function<void()>& work) { return thread->survives(work); };
}

}  // namespace anyattn::drivers::webgpu
