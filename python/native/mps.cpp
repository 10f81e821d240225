#include "mps.hpp"

#include <anyattn/metal.h>

#include <exception>

#include "unlocked.hpp"

namespace anyattn::python {
namespace {

namespace nb = nanobind;

// This is the current stream, as <torch/mps.h> offers it to extensions.
class PyTorchStream {
 public:
  explicit PyTorchStream(nb::handle address_of) {
    const auto find = [&]<class Function>(Function*& function, const char* name) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): Python holds an address as an integer.
      function = reinterpret_cast<Function*>(nb::cast<uintptr_t>(address_of(name)));
    };
    find(commit_, "_ZN5torch3mps6commitEv");
    find(command_buffer_, "_ZN5torch3mps18get_command_bufferEv");
    find(dispatch_queue_, "_ZN5torch3mps18get_dispatch_queueEv");
    find(dispatch_sync_, "dispatch_sync_f");
    find(push_pool_, "objc_autoreleasePoolPush");
    find(pop_pool_, "objc_autoreleasePoolPop");
    find(selector_, "sel_registerName");
    find(send_, "objc_msgSend");
  }

  // Takes a turn on the dispatch queue that guards the stream, and lends `use` a command buffer with no open encoder.
  void with_command_buffer(const std::function<void(void*)>& use) const {
    std::exception_ptr failure;  // No exception may pass through the queue.
    auto turn = [&] {
      void* const pool = push_pool_();
      try {
        commit_();  // PyTorch keeps its encoder open between operations, and in 2.8 nothing else here would end it.
        use(command_buffer_());
      } catch (...) {
        failure = std::current_exception();
      }
      pop_pool_(pool);
    };
    dispatch_sync_(dispatch_queue_(), &turn, [](void* context) { (*static_cast<decltype(turn)*>(context))(); });
    if (failure) std::rethrow_exception(failure);
  }

  void* send(void* object, const char* message) const { return send_(object, selector_(message)); }

 private:
  void (*commit_)() = nullptr;
  void* (*command_buffer_)() = nullptr;
  void* (*dispatch_queue_)() = nullptr;
  void (*dispatch_sync_)(void* queue, void* context, void (*work)(void* context)) = nullptr;
  void* (*push_pool_)() = nullptr;
  void (*pop_pool_)(void* pool) = nullptr;
  void* (*selector_)(const char* name) = nullptr;
  void* (*send_)(void* object, void* selector) = nullptr;
};

struct Mps {
  PyTorchStream stream;
  Device device;
};

// It is set once, with the GIL. It is never destroyed, because Metal cannot be called while the process exits.
const Mps* started = nullptr;

const Mps& mps() {
  if (started == nullptr) throw Error(ANYATTN_INTERNAL_ERROR, "start_mps has not been called");
  return *started;
}

// The self-test takes seconds, for which other threads need not wait.
Device adopted_device(const PyTorchStream& stream) {
  const Unlocked unlocked;
  void* queue = nullptr;  // PyTorch never releases it.
  stream.with_command_buffer([&](void* commands) { queue = stream.send(commands, "commandQueue"); });
  anyattn_device* device = nullptr;
  check(anyattn_metal_device_adopt(queue, &device));
  return Device(device);
}

}  // namespace

void start_mps(nb::handle address_of) {
  if (started != nullptr) return;
  const PyTorchStream stream(address_of);
  const Device device = adopted_device(stream);
  if (started == nullptr) started = new Mps{stream, device};  // Another thread may have come first.
}

const Device& mps_device() { return mps().device; }

void* MpsBuffers::handle_of(uintptr_t buffer) {
  if (buffer == 0) return nullptr;  // An empty tensor has none.
  for (const auto& [known, handle] : adopted_) {
    if (known == buffer) return handle.get();
  }
  anyattn_device* const device = mps_device().c();
  void* handle = nullptr;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python holds an address as an integer.
  check(anyattn_metal_buffer_adopt(device, reinterpret_cast<void*>(buffer), &handle));
  adopted_.emplace_back(buffer, std::shared_ptr<void>(handle, [=](void* each) { anyattn_buffer_free(device, each); }));
  return handle;
}

// Metal orders a queue's encoders by the buffers that they use, since PyTorch has it track their hazards. So a buffer
// that the allocator hands out again at once is as safe as it is after one of PyTorch's own kernels.
void on_mps_stream(const std::function<void(void*)>& work) {
  const PyTorchStream& pytorch = mps().stream;
  anyattn_device* const device = mps_device().c();
  pytorch.with_command_buffer([&](void* commands) {
    const std::shared_ptr<void> encoder(pytorch.send(commands, "computeCommandEncoder"),
                                        [&](void* open) { pytorch.send(open, "endEncoding"); });
    void* opened = nullptr;
    check(anyattn_metal_stream_open(device, encoder.get(), &opened));
    const std::shared_ptr<void> stream(opened, [=](void* each) { anyattn_metal_stream_close(device, each); });
    work(stream.get());
  });
}

}  // namespace anyattn::python
