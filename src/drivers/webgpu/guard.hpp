// wgpu-native has no way to report an error from a submission, a wait or a device's release. It panics, and a Rust
// panic that reaches a C function calls abort(). Those are just the calls in which the loss of a device first shows.
#pragma once

#include <functional>
#include <memory>

namespace anyattn::drivers::webgpu {

// An AbortGuard is a thread for such calls. While it works, a handler for SIGABRT stops this thread alone if it aborts,
// and leaves any other abort to the handler that the process had. The caller's thread could not serve: Rust would take
// it to be panicking for ever after, and wgpu-native frees nothing on such a thread.
class AbortGuard {
 public:
  AbortGuard();
  AbortGuard(const AbortGuard&) = delete;
  AbortGuard& operator=(const AbortGuard&) = delete;
  ~AbortGuard();

  // Runs `work` on that thread, waits for it, and throws what it throws. `work` may call this in turn.
  // Gives false if `work` aborted, and from then on runs nothing.
  [[nodiscard]] bool survives(const std::function<void()>& work);

 private:
  class Thread;

  std::unique_ptr<Thread> thread_;
};

}  // namespace anyattn::drivers::webgpu
