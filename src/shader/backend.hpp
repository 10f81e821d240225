// The back ends that run the shaders.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/backend.hpp"
#include "drivers/driver.hpp"
#include "shader/queue.hpp"

namespace anyattn::shader {

// Names them `backend`:0 and so on, discrete GPUs first and software last.
core::Devices devices(const std::string& backend, std::vector<drivers::Adapter> adapters);

std::shared_ptr<core::Device> device(const std::string& name, drivers::Adapter adapter,
                                     Submission submission = Submission::at_once);

// For bringing in an engine's buffers and streams. Refuses a device whose name does not begin with `backend`.
Queue& queue_of(core::Device& device, const std::string& backend);

}  // namespace anyattn::shader
