#pragma once

#include <memory>

#include "core/backend.hpp"
#include "cpu/targets.hpp"

namespace anyattn::cpu {

std::unique_ptr<core::Kernel> make_kernel(const Target& target);

}  // namespace anyattn::cpu
