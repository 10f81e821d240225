// Writes shapes, units and names in the forms in which the command shows them.
#pragma once

#include <anyattn/options.hpp>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace anyattn::cli {

inline std::string name_of(Layout layout) { return layout == Layout::bhsd ? "bhsd" : "bshd"; }
inline std::string name_of(Pass pass) { return pass == Pass::forward ? "forward" : "backward"; }

// Changes only the letters of ASCII.
std::string lowercase(std::string text);

// Returns text such as "(2, 4, 64)".
std::string shape_text(std::span<const int64_t> shape);

// Returns text such as "41.3 us", with three digits and whichever unit suits them. `value` is in the first, and each is
// 1000 of the last.
std::string with_unit(double value, std::span<const char* const> units);
std::string duration_text(double seconds);
std::string size_text(double bytes);

// Writes control characters and bytes that are not UTF-8 as \xNN, so that a name cannot steer the terminal.
std::string printable(std::string_view text);

}  // namespace anyattn::cli
