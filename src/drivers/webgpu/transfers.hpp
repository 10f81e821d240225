#pragma once

#include "drivers/webgpu/context.hpp"

namespace anyattn::drivers::webgpu {

// Copies of any offset and size between the host and a device, which itself copies only whole words.
class Transfers {
 public:
  explicit Transfers(Context& context) : context_(context) {}

  void upload(const Binding& to, const std::byte* host);
  void download(const Binding& from, std::byte* host);

 private:
  Context& context_;
  Owned<WGPUBuffer> staging_;  // made late, since an engine that hands over its own buffers may never need it
};

}  // namespace anyattn::drivers::webgpu
