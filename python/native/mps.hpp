// This file runs work on the tensors of PyTorch's `mps` device, in PyTorch's own command buffers. It links neither
// PyTorch nor Apple's libraries: anyattn/torch/_mps.py finds their functions.
#pragma once

#include <anyattn/anyattn.h>
#include <nanobind/nanobind.h>

#include <anyattn/device.hpp>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace anyattn::python {

// This describes a tensor in DLPack's terms. DLPack itself cannot serve: PyTorch 2.8 does not export these tensors, and
// several later releases add a view's offset to the address of the MTLBuffer object.
struct MpsTensor {
  uintptr_t buffer;
  uint64_t byte_offset;
  uint8_t dtype_code, dtype_bits;
  std::vector<int64_t> shape, strides;
};

// Adopts PyTorch's Metal device, unless that has been done. `address_of` takes the name of a C function.
void start_mps(nanobind::handle address_of);

const Device& mps_device();

// This has the handles of one call's buffers. They must not outlive it, since PyTorch's allocator reads a buffer's
// count of references to tell whether it may free it.
class MpsBuffers {
 public:
  // Views of one buffer get one handle, by which the library sees an overlap.
  void* handle_of(uintptr_t buffer);

 private:
  std::vector<std::pair<uintptr_t, std::shared_ptr<void>>> adopted_;
};

// Calls `work` with a launch's stream, whose commands follow all that PyTorch has encoded. Call it without the GIL, and
// do not let `work` take that: a thread that holds it may be waiting for the same turn.
void on_mps_stream(const std::function<void(void* stream)>& work);

}  // namespace anyattn::python
