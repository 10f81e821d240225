#pragma once

#ifndef _WIN32
#include <pthread.h>
#endif

namespace anyattn::python {

// Has `handler` called in the child after every later fork, and tells whether it will be. Windows has no fork.
inline bool on_fork([[maybe_unused]] void (*handler)()) {
#ifdef _WIN32
  return false;
#else
  return pthread_atfork(nullptr, nullptr, handler) == 0;
#endif
}

}  // namespace anyattn::python
