// Defines the ways in which a command ends.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "cli/text.hpp"

namespace anyattn::cli {

enum class Exit : uint8_t {
  success = 0,
  wrong_result = 1,  // A result misses the reference, or nothing was checked.
  refused = 2,       // A flag or a file is bad, or no kernel covers the problem.
  failed = 3,        // A device, memory or the disk failed.
};

// The user's flags or files break a rule.
class Refusal : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws a Refusal. Its message is escaped here, since what() would end at a NUL.
template <typename... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw Refusal(printable(fmt::format(format, std::forward<Arguments>(arguments)...)));
}

// Calls `work`, and begins any refusal with what it concerns.
template <typename Work>
auto concerning(std::string_view subject, const Work& work) {
  try {
    return work();
  } catch (const Refusal& refusal) {
    refuse("{}: {}", subject, refusal.what());
  }
}

}  // namespace anyattn::cli
