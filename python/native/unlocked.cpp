#include "unlocked.hpp"

#include <chrono>
#include <thread>

#include "fork.hpp"
#include "openmp.hpp"

namespace anyattn::python {
namespace {

// Python runs signal handlers only on this thread. The others need not compete for the GIL during a call.
auto main_thread = decltype(PyThread_get_thread_ident()){};

void lock(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    while (true) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

}  // namespace

void find_main_thread() {
  const nanobind::object thread = nanobind::module_::import_("threading").attr("main_thread")();
  main_thread = nanobind::cast<decltype(main_thread)>(thread.attr("ident"));
  on_fork([] { main_thread = PyThread_get_thread_ident(); });
}

Unlocked::Unlocked() : state_(PyEval_SaveThread()) {}

Unlocked::~Unlocked() { lock(state_); }

anyattn_launch Unlocked::launch(std::optional<uintptr_t> stream) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python holds a stream as an integer.
  Launch launch{.stream = reinterpret_cast<void*>(stream.value_or(0))};
  if (PyThread_get_thread_ident() == main_thread) {
    launch.should_stop = run_signal_handlers;
    launch.stop_context = this;
  }
  lend_openmp_team(launch);
  return launch.c();
}

int32_t Unlocked::run_signal_handlers(void* self) {
  PyThreadState*& state = static_cast<Unlocked*>(self)->state_;
  lock(state);
  const int32_t failure = PyErr_CheckSignals();
  state = PyEval_SaveThread();
  return failure;
}

}  // namespace anyattn::python
