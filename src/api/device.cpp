// These entry points serve an open device and its memory.
#include <algorithm>

#include "api/boundary.hpp"

using anyattn::api::guarded;
using anyattn::api::required;

void anyattn_device_close(anyattn_device* device) { delete device; }

const char* anyattn_device_name(const anyattn_device* device) {
  return device == nullptr ? nullptr : device->device->name.c_str();
}

const char* anyattn_device_description(const anyattn_device* device) {
  return device == nullptr ? nullptr : device->device->description.c_str();
}

size_t anyattn_device_kernel_count(const anyattn_device* device) {
  return device == nullptr ? 0 : device->device->kernels.size();
}

const char* anyattn_device_kernel_name(const anyattn_device* device, size_t index) {
  return index < anyattn_device_kernel_count(device) ? device->device->kernels[index]->name() : nullptr;
}

anyattn_status anyattn_device_synchronize(anyattn_device* device, void* stream) {
  return guarded([&] { required(device, "device").device->synchronize(stream); });
}

anyattn_status anyattn_buffer_allocate(anyattn_device* device, uint64_t bytes, void** buffer) {
  return guarded([&] {
    void*& result = required(buffer, "buffer");
    result = required(device, "device").device->allocate(std::max<uint64_t>(bytes, 1));
  });
}

void anyattn_buffer_free(anyattn_device* device, void* buffer) {
  if (device != nullptr && buffer != nullptr) device->device->free(buffer);
}

anyattn_status anyattn_buffer_upload(anyattn_device* device, void* buffer, uint64_t byte_offset, const void* host,
                                     uint64_t bytes) {
  return guarded([&] {
    if (bytes == 0) return;
    if (buffer == nullptr || host == nullptr)
      anyattn::core::refuse("{} is null", buffer == nullptr ? "buffer" : "host");
    required(device, "device").device->upload({buffer, byte_offset}, host, bytes);
  });
}

anyattn_status anyattn_buffer_download(anyattn_device* device, const void* buffer, uint64_t byte_offset, void* host,
                                       uint64_t bytes) {
  return guarded([&] {
    if (bytes == 0) return;
    if (buffer == nullptr || host == nullptr)
      anyattn::core::refuse("{} is null", buffer == nullptr ? "buffer" : "host");
    required(device, "device").device->download({const_cast<void*>(buffer), byte_offset}, host, bytes);
  });
}
