#pragma once

#include "drivers/webgpu/submissions.hpp"

namespace anyattn::drivers::webgpu {

// This class copies any range of bytes between the host and a device, which itself copies only whole words.
class Transfers {
 public:
  Transfers(const Context& context, Submissions& submissions) : context_(context), submissions_(submissions) {}

  void upload(const Binding& to, const std::byte* host);
  void download(const Binding& from, std::byte* host);

 private:
  const Context& context_;
  Submissions& submissions_;
  Owned<WGPUBuffer> staging_;  // It is made late, since an engine that hands over its own buffers may never need it.
};

}  // namespace anyattn::drivers::webgpu
