#pragma once

#include "core/backend.hpp"

namespace anyattn::cpu {

core::Devices devices();

// 0 restores the default.
void set_num_threads(int threads);
int num_threads() noexcept;

}  // namespace anyattn::cpu
