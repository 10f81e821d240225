#pragma once

#include <anyattn/anyattn.h>

#include <anyattn/device.hpp>
#include <cstdint>

namespace anyattn::python {

// This is a device's copy of a host tensor. It takes no more memory than the tensor's distinct elements.
class Staged {
 public:
  Staged(const Device& device, const anyattn_tensor& host);

  [[nodiscard]] const anyattn_tensor& tensor() const { return copy_; }
  void upload() const;
  void download() const;

 private:
  anyattn_tensor host_;
  anyattn_tensor copy_;
  bool compacted_ = false;  // If it is set, the copy leaves out the gaps between the host's elements.
  Buffer buffer_;
};

}  // namespace anyattn::python
