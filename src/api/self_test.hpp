#pragma once

#include <memory>

#include "core/backend.hpp"

namespace anyattn::api {

// Runs both passes of each kernel on a small problem whose answers are known in closed form. On a wrong answer or a
// failure, it throws an Error that makes the device unavailable and says what to report.
void require_self_test(const std::shared_ptr<core::Device>& device);

}  // namespace anyattn::api
