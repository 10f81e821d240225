// This file lets work run without the GIL.
#pragma once

#include <anyattn/anyattn.h>
#include <nanobind/nanobind.h>

#include <anyattn/options.hpp>
#include <cstdint>
#include <optional>

namespace anyattn::python {

// Call it once, with the GIL, before any Unlocked is made.
void find_main_thread();

// An Unlocked releases the GIL while it lives. If the interpreter begins to exit meanwhile, this thread sleeps until
// the process ends. nanobind's own guard would abort then, because Python ends such a thread by unwinding its stack.
class Unlocked {
 public:
  Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

  // On the main thread, a long run with this launch calls Python's signal handlers, and stops if one of them raises. It
  // then returns ANYATTN_INTERRUPTED with that exception set. Without a stream, the run takes the default one.
  [[nodiscard]] anyattn_launch launch(std::optional<uintptr_t> stream);

 private:
  static int32_t run_signal_handlers(void* self);

  PyThreadState* state_;
};

}  // namespace anyattn::python
