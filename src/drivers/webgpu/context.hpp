#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>

#include "drivers/driver.hpp"
#include "drivers/webgpu/api.hpp"

namespace anyattn::drivers::webgpu {

struct Buffer final : Memory {
  explicit Buffer(Owned<WGPUBuffer> owned) : handle(std::move(owned)) {}

  Owned<WGPUBuffer> handle;
};

inline WGPUBuffer handle_of(const Memory& memory) { return static_cast<const Buffer&>(memory).handle.get(); }

WGPULimits limits_of(const Api& api, WGPUDevice device);

// A device and its queue, with failures as exceptions. wgpu-native ends the process when it is given an invalid command
// buffer, or is asked to submit to or wait for a lost device, so those calls are made only here, after checks.
class Context {
 public:
  Context(const Api& functions, Owned<WGPUDevice> device);

  [[nodiscard]] WGPUDevice device() const { return device_.get(); }
  [[nodiscard]] WGPUQueue queue() const { return queue_.get(); }

  // Throws the first error of the calls, which the device's own error callback then does not see.
  void checked(const char* doing, const std::function<void()>& calls) const;

  template <class Handle, class Descriptor>
  Owned<Handle> create(Handle (*make)(WGPUDevice, const Descriptor*), void (*release)(Handle),
                       const Descriptor& descriptor, const char* doing) const {
    Owned<Handle> made;
    checked(doing, [&] { made = own(make(device(), &descriptor), release); });
    return made;
  }

  [[nodiscard]] Owned<WGPUBuffer> create_buffer(uint64_t bytes, WGPUBufferUsage usage) const;

  void write(WGPUBuffer buffer, uint64_t offset, std::span<const std::byte> bytes) const;

  // Submits what `encode` writes, after the queue's pending writes.
  void submit(const std::function<void(WGPUCommandEncoder)>& encode);
  void wait();

  // Waits for the work on a mappable buffer, and lends its first bytes to `use`.
  void read(WGPUBuffer buffer, size_t bytes, const std::function<void(const std::byte*)>& use);

  void require_alive() const;

  const Api api;

 private:
  Owned<WGPUDevice> device_;
  Owned<WGPUQueue> queue_;
  Owned<WGPUBuffer> probe_;
  std::deque<WGPUSubmissionIndex> in_flight_;
};

}  // namespace anyattn::drivers::webgpu
