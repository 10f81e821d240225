#pragma once

#include <memory>
#include <string>

#include "shader/backend.hpp"

namespace anyattn::api {

// Runs a kernel on a small problem whose answers are known in closed form. After a wrong answer or a failure to
// compile, it gives an objection that says what to report. It throws what is no fault of the kernel's, such as a lost
// device.
std::string self_test_fault(const std::shared_ptr<core::Device>& device, const std::string& kernel,
                            const shader::Variant& variant);

}  // namespace anyattn::api
