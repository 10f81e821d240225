#pragma once

#include "core/append.hpp"

namespace anyattn::cpu {

void append_rows(const core::Append& append);

}  // namespace anyattn::cpu
