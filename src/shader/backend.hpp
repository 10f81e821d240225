// This file makes the devices of the back ends that run the shaders.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shader/queue.hpp"
#include "shader/variant.hpp"

namespace anyattn::shader {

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
