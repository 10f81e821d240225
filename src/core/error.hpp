#pragma once

#include <anyattn/anyattn.h>
#include <fmt/format.h>

#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace anyattn::core {

// Any part of the library may throw this, and the C entry points turn it into a status.
class Error : public std::runtime_error {
 public:
  Error(anyattn_status status, const std::string& message) : std::runtime_error(message), status_(status) {}

  [[nodiscard]] anyattn_status status() const { return status_; }

 private:
  anyattn_status status_;
};

// Gives "a, b and c", with `last` in place of " and ".
std::string listed(std::span<const std::string> items, std::string_view last = " and ");

[[noreturn]] void throw_refusal(fmt::string_view format, fmt::format_args arguments);

// A refusal names the argument, its value and the rule.
template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw_refusal(format.get(), fmt::make_format_args(arguments...));
}

}  // namespace anyattn::core
