// How a command ends.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string_view>

#include "cli/text.hpp"

namespace anyattn::cli {

enum class Exit : uint8_t {
  success = 0,
  wrong_result = 1,  // a result misses the reference, or nothing was checked
  refused = 2,       // a bad flag or file, or a problem that no kernel covers
  failed = 3,        // a device, memory or the disk let us down
};

// The user's flags or files break a rule.
class Refusal : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw Refusal(printable(concat(parts...)));  // here, since what() would end at a NUL
}

// Calls `work`, and begins any refusal with what it concerns.
template <typename Work>
auto concerning(std::string_view subject, const Work& work) {
  try {
    return work();
  } catch (const Refusal& refusal) {
    refuse(subject, ": ", refusal.what());
  }
}

}  // namespace anyattn::cli
