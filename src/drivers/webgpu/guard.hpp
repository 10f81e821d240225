// wgpu-native has no way to report an error from a submission, a wait or a device's release. It panics, and a Rust
// panic that reaches a C function calls abort(). Those are just the calls in which the loss of a device first shows.
#pragma once

#include <functional>

namespace anyattn::drivers::webgpu {

// An AbortGuard is a thread for such calls. While it works, a handler for SIGABRT stops this thread alone if it aborts,
// and leaves any other abort to the handler that the process had. The caller's thread could not serve: Rust would take
// it to be panicking for ever after, and wgpu-native frees nothing on such a thread.
//
// A call runs `work` on that thread, waits for it, and throws what it throws. `work` may call the guard in turn. The
// result is false if `work` aborted, and from then on the guard runs nothing.
using AbortGuard = std::function<bool(const std::function<void()>& work)>;

AbortGuard new_abort_guard();

}  // namespace anyattn::drivers::webgpu
