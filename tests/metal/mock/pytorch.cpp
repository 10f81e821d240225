// This mocks PyTorch's stream on `mps`, for tests/python/mps_stand_in.py. It has the stricter rule of each release: as
// in 2.8 an encoder stays open until a commit, and as in 2.16 the stream may be used only on its dispatch queue.
#include <cstdint>
#include <mutex>

#include "tests/metal/mock/control.hpp"
#include "tests/metal/mock/device.hpp"

using anyattn::mock::Object;
using anyattn::mock::require;
using anyattn::mock::send;

// NOLINTBEGIN(readability-identifier-naming): These are Apple's names.
extern "C" Object* MTLCreateSystemDefaultDevice();
extern "C" Object* objc_autoreleasePoolPush();
extern "C" void objc_autoreleasePoolPop(Object* pool);
// NOLINTEND(readability-identifier-naming)

namespace {

constexpr size_t kPrivateStorage = 2 << 4;

struct Stream {
  Object* device = MTLCreateSystemDefaultDevice();
  Object* queue = send(device, "newCommandQueue");
  anyattn::mock::Strong commands, encoder;
  std::mutex dispatch_queue;
};

thread_local bool is_on_queue = false;

Stream& stream() {
  static auto* const only = new Stream;
  return *only;
}

void in_turn(const std::function<void()>& work) {
  require(!is_on_queue, "a wait for a dispatch queue from inside it would never end");
  const std::scoped_lock lock(stream().dispatch_queue);
  is_on_queue = true;
  work();
  is_on_queue = false;
}

void in_turn_with_pool(const std::function<void()>& work) {
  Object* pool = objc_autoreleasePoolPush();
  in_turn(work);
  objc_autoreleasePoolPop(pool);
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage): Python finds these by name.
namespace torch::mps {

void* get_dispatch_queue() { return &stream().dispatch_queue; }

void* get_command_buffer() {
  require(is_on_queue, "PyTorch's stream was used off its dispatch queue");
  if (!stream().commands) stream().commands = retained(send(stream().queue, "commandBuffer"));
  return stream().commands.get();
}

void commit() {
  auto* commands = static_cast<Object*>(get_command_buffer());
  if (stream().encoder) send<void>(std::exchange(stream().encoder, nullptr).get(), "endEncoding");
  send<void>(commands, "commit");
  stream().commands.reset();
}

}  // namespace torch::mps

namespace c10 {
enum class DeviceType : int8_t;
}  // namespace c10

// This takes the place of PyTorch's own, so that autograd asks nothing about streams of a device that its build lacks.
namespace at::accelerator {
bool isAccelerator(c10::DeviceType /*type*/) { return false; }  // NOLINT(readability-identifier-naming)
}  // namespace at::accelerator

extern "C" {

void dispatch_sync_f(void* queue, void* context, void (*work)(void*)) {
  require(queue == torch::mps::get_dispatch_queue(), "the mock has only PyTorch's dispatch queue");
  in_turn([&] { work(context); });
}

Object* mock_new_buffer(size_t bytes) {
  return send(stream().device, "newBufferWithLength:options:", bytes, kPrivateStorage);
}

void* mock_contents(Object* buffer) { return buffer->as<anyattn::mock::Buffer>().contents(); }

int mock_references(Object* buffer) { return buffer->references; }

// This stands for one of PyTorch's own kernels.
void mock_encode(void (*kernel)()) {
  in_turn_with_pool([&] {
    auto* commands = static_cast<Object*>(torch::mps::get_command_buffer());
    if (!stream().encoder) stream().encoder = retained(send(commands, "computeCommandEncoder"));
    encode_on_host(stream().encoder.get(), kernel);
  });
}

void mock_synchronize() {
  in_turn_with_pool([] {
    const anyattn::mock::Strong last = retained(static_cast<Object*>(torch::mps::get_command_buffer()));
    torch::mps::commit();
    send<void>(last.get(), "waitUntilCompleted");
    require(send(last.get(), "error") == nullptr, "PyTorch's command buffer failed");
  });
}
}
// NOLINTEND(misc-use-internal-linkage)
