// This file makes the devices of the back ends that run the shaders.
#pragma once

#include <compare>
#include <memory>
#include <string>
#include <vector>

#include "core/backend.hpp"
#include "shader/queue.hpp"

namespace anyattn::shader {

// These values chiefly decide which of a family's pipelines run. A test with the same values compiles few of its own.
struct Variant {
  core::Pass pass = core::Pass::forward;
  core::DType dtype = core::DType::f16;
  int head_dim = 64;  // These two are multiples of 16, and with a quantised cache of its blocks.
  int value_dim = 64;
  bool is_quantised = false;
  int block_q = 0;  // Unless it is 0, the test forces this.

  auto operator<=>(const Variant&) const = default;
};

// No vendor's shader compiler is trusted until a family has given known answers on it.
// A SelfTest runs a kernel on a device that tests nothing by itself. It returns what went wrong, or nothing.
using SelfTest = std::string (*)(const std::shared_ptr<core::Device>& device, const std::string& kernel,
                                 const Variant&);

// A plan tests the variant that it needs, unless the device is a software one, and passes over a kernel that has
// failed.
std::shared_ptr<core::Device> device(const std::string& name, drivers::Adapter adapter, SelfTest self_test,
                                     Submission submission = Submission::at_once);

// Names the devices `backend`:0 and so on, with discrete GPUs first and software last.
core::Devices devices(const std::string& backend, std::vector<drivers::Adapter> adapters, SelfTest self_test);

// Tests one variant of each pass of every kernel at once. If the kernel of last resort fails, this throws an Error that
// makes the device unavailable.
std::shared_ptr<core::Device> tested(std::shared_ptr<core::Device> device);

// Returns the queue, through which an engine's buffers and streams are brought in. Refuses a device whose name does not
// begin with `backend`.
Queue& queue_of(core::Device& device, const std::string& backend);

}  // namespace anyattn::shader
