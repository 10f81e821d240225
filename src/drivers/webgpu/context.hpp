#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "drivers/driver.hpp"
#include "drivers/webgpu/api.hpp"
#include "drivers/webgpu/guard.hpp"

namespace anyattn::drivers::webgpu {

inline WGPUBuffer handle_of(const Binding& binding) { return static_cast<WGPUBuffer>(binding.memory.get()); }

WGPULimits limits_of(const Api& api, WGPUDevice device);

// Takes over a reference, whose release survives a lost device.
Owned<WGPUDevice> own_device(const Api& api, WGPUDevice device);

// A Context is a device and its queue. It turns their failures into exceptions.
class Context {
 public:
  Context(const Api& functions, Owned<WGPUDevice> device);

  [[nodiscard]] WGPUDevice device() const { return device_.get(); }
  [[nodiscard]] WGPUQueue queue() const { return queue_.get(); }

  // Runs the calls under the AbortGuard. If they abort, the device is lost. Each outermost use wakes another thread.
  void guarded(const std::function<void()>& calls) const;
  // Does the same, and throws the first error of the calls, which the device's own error callback then does not see.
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

  // Lends `use` the first bytes of a mappable buffer, once the work on it has finished.
  void read(WGPUBuffer buffer, size_t bytes, const std::function<void(const std::byte*)>& use) const;

  void require_alive() const;
  // Marks the device as lost and throws, as every guarded call does from now on.
  [[noreturn]] void lose(const std::string& cause) const;

  const Api api;

 private:
  AbortGuard guard_ = new_abort_guard();
  mutable std::string loss_;  // It is empty while the device lives.
  Owned<WGPUDevice> device_;
  Owned<WGPUQueue> queue_;
  Owned<WGPUBuffer> probe_;
};

// driver.cpp defines this.
std::unique_ptr<Driver> open(const Api& api, Owned<WGPUDevice> device);

}  // namespace anyattn::drivers::webgpu
