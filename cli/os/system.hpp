#pragma once

#include <string>

namespace anyattn::cli::os {

// Names the operating system and its version, but not the machine.
std::string system_version();

}  // namespace anyattn::cli::os
