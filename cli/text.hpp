// Building the strings that people read.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "testkit/text.hpp"

namespace anyattn::cli {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  return testkit::text(parts...);
}

std::string joined(std::span<const std::string> items, std::string_view separator = ", ");

// Changes only the letters of ASCII.
std::string lowercase(std::string text);

// "(2, 4, 64)".
std::string shape_text(std::span<const int64_t> shape);

// With `decimals` digits after the point.
std::string fixed(double value, int decimals);

// "1.2e-07".
std::string scientific(double value);

// "41.3 us": three digits, and whichever unit suits them. `value` is in the first, and each is 1000 of the last.
std::string with_unit(double value, std::span<const char* const> units);
std::string duration_text(double seconds);
std::string size_text(double bytes);

// Writes control characters and bytes that are not UTF-8 as \xNN, so that a name cannot steer the terminal.
std::string printable(std::string_view text);

}  // namespace anyattn::cli
