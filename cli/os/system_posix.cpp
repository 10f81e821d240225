#include <sys/utsname.h>

#include "cli/os/system.hpp"

namespace anyattn::cli::os {

std::string system_version() {
  utsname names{};
  if (uname(&names) != 0) return "an unknown system";
  return std::string(names.sysname) + " " + names.release + " " + names.machine;
}

}  // namespace anyattn::cli::os
