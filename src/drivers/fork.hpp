// A forked child inherits a GPU driver's locks and handles, but none of its threads, so a call there may never return.
// That holds across the APIs too, since WebGPU runs on the other two.
#pragma once

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "core/error.hpp"
#include "os/process.hpp"

namespace anyattn::drivers {

inline constexpr const char* kForkAdvice =
    "this process was forked from one that had started Vulkan, WebGPU or Metal, and a GPU driver does not survive a "
    "fork. Spawn the process instead: in Python, use multiprocessing's start method \"spawn\"";

// In such a child nothing of a driver's may be used, or even freed.
inline std::atomic<bool> is_forked_child = false;

// This must come before every use of a driver.
inline void require_unforked() {
  if (is_forked_child) throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, kForkAdvice);
  [[maybe_unused]] static const bool registered = os::on_fork([] { is_forked_child = true; });
}

// This must come after a driver has started, and so has registered its exit handlers. Those wait for threads that a
// forked child lacks. The handler added here runs before them, and in such a child ends the process with its streams
// flushed.
inline void keep_exit_handlers_from_forked_children() {
#ifdef __GLIBC__
  on_exit(
      [](int status, void* /*argument*/) {
        if (!is_forked_child) return;
        std::fflush(nullptr);
        std::_Exit(status);
      },
      nullptr);
#endif
}

}  // namespace anyattn::drivers
