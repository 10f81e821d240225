#pragma once

#include <concepts>

namespace anyattn {

// The count must be at least 0 and the unit above 0. The result has their common type.
constexpr auto divide_up(std::integral auto count, std::integral auto unit) { return (count + unit - 1) / unit; }
constexpr auto round_up(std::integral auto count, std::integral auto unit) { return divide_up(count, unit) * unit; }

}  // namespace anyattn
