#pragma once

#include <anyattn/anyattn.h>

#include <anyattn/error.hpp>
#include <memory>
#include <string>
#include <vector>

namespace anyattn {

struct Backend {
  std::string name;
  std::vector<std::string> devices;
  std::string unavailable_reason;  // It is empty when there is a device.
};

inline std::vector<Backend> backends() {
  std::vector<Backend> all(anyattn_backend_count());
  for (size_t backend = 0; backend < all.size(); ++backend) {
    all[backend].name = anyattn_backend_name(backend);
    for (size_t index = 0; index < anyattn_backend_device_count(backend); ++index) {
      all[backend].devices.emplace_back(anyattn_backend_device_name(backend, index));
    }
    if (const char* reason = anyattn_backend_unavailable_reason(backend)) all[backend].unavailable_reason = reason;
  }
  return all;
}

// A Device is a shared handle: copies refer to one device.
class Device {
 public:
  // Takes ownership, as of a device that an interop header made.
  explicit Device(anyattn_device* handle) : handle_(handle, anyattn_device_close) {}

  // Opens a device ("cpu", "cuda:1"), the first of a back end ("vulkan"), or "best".
  static Device open(const std::string& name) {
    anyattn_device* handle = nullptr;
    check(anyattn_device_open(name.c_str(), &handle));
    return Device(handle);
  }

  static std::vector<Device> all() {
    std::vector<Device> devices;
    for (const Backend& backend : backends()) {
      for (const std::string& name : backend.devices) devices.push_back(open(name));
    }
    return devices;
  }

  [[nodiscard]] anyattn_device* c() const { return handle_.get(); }
  [[nodiscard]] std::string name() const { return anyattn_device_name(c()); }
  [[nodiscard]] std::string description() const { return anyattn_device_description(c()); }

  // The preferred kernel comes first.
  [[nodiscard]] std::vector<std::string> kernels() const {
    std::vector<std::string> names(anyattn_device_kernel_count(c()));
    for (size_t index = 0; index < names.size(); ++index) names[index] = anyattn_device_kernel_name(c(), index);
    return names;
  }

  void synchronize(void* stream = nullptr) const { check(anyattn_device_synchronize(c(), stream)); }

 private:
  std::shared_ptr<anyattn_device> handle_;
};

// A Buffer is untyped device memory. Copies share it, and the last one frees it.
class Buffer {
 public:
  Buffer() = default;

  Buffer(const Device& device, size_t bytes) : device_(device.c()), size_(bytes) {
    void* data = nullptr;
    check(anyattn_buffer_allocate(device_, bytes, &data));
    data_ = {data, [device](void* owned) { anyattn_buffer_free(device.c(), owned); }};
  }

  [[nodiscard]] void* data() const { return data_.get(); }
  [[nodiscard]] size_t size() const { return size_; }

  void upload(const void* host, size_t bytes, size_t offset = 0) const {
    require_range(bytes, offset);
    check(anyattn_buffer_upload(device_, data(), offset, host, bytes));
  }

  void download(void* host, size_t bytes, size_t offset = 0) const {
    require_range(bytes, offset);
    check(anyattn_buffer_download(device_, data(), offset, host, bytes));
  }

 private:
  void require_range(size_t bytes, size_t offset) const {
    if (offset > size_ || bytes > size_ - offset) {
      throw Error(ANYATTN_INVALID_ARGUMENT, std::to_string(bytes) + " bytes at offset " + std::to_string(offset) +
                                                " do not fit a buffer of " + std::to_string(size_));
    }
  }

  anyattn_device* device_ = nullptr;  // data_'s deleter keeps it open.
  size_t size_ = 0;
  std::shared_ptr<void> data_;
};

// Sets the size of the CPU pool; 0 restores the default.
inline void set_num_threads(int threads) { check(anyattn_set_num_threads(threads)); }
inline int num_threads() { return anyattn_num_threads(); }

inline std::string version() { return anyattn_version(); }

}  // namespace anyattn
