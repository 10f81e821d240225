#pragma once

#include <fmt/format.h>

#include <anyattn/error.hpp>
#include <span>
#include <string>
#include <string_view>

namespace anyattn::core {

// Any part of the library may throw this, and the C entry points turn it into a status.
using anyattn::Error;

// Gives "a, b and c", with `last` in place of " and ".
std::string listed(std::span<const std::string> items, std::string_view last = " and ");

[[noreturn]] void throw_refusal(fmt::string_view format, fmt::format_args arguments);

// A refusal names the argument, its value and the rule.
template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw_refusal(format.get(), fmt::make_format_args(arguments...));
}

}  // namespace anyattn::core
