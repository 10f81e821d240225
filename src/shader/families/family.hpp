// A family is what users know as a named kernel: programs that need the same of a device, and the choice among them.
#pragma once

#include <array>
#include <string>

#include "core/backend.hpp"
#include "drivers/capabilities.hpp"
#include "shader/job.hpp"

namespace anyattn::shader {

// Its functions are pure, and need no device.
struct Family {
  const char* name;
  core::Support support;
  bool (*runs_on)(const drivers::Capabilities&);
  // Says why a problem within `support` is still beyond the family. The answer is empty if it is not.
  std::string (*objection)(const core::Problem&, const drivers::Capabilities&);
  Schedule (*plan)(const core::Problem&, const drivers::Capabilities&);
};

extern const Family kDecodeFamily;
extern const Family kPortableFamily;
extern const Family kGroupMatrixFamily;
extern const Family kSubgroupMatrixFamily;

// The preferred one comes first.
inline constexpr std::array kFamilies = {&kDecodeFamily, &kSubgroupMatrixFamily, &kGroupMatrixFamily, &kPortableFamily};

}  // namespace anyattn::shader
