#include "core/error.hpp"

#include <fmt/ranges.h>

namespace anyattn::core {

std::string listed(std::span<const std::string> items, std::string_view last) {
  if (items.size() < 2) return items.empty() ? "" : items.front();
  return fmt::format("{}{}{}", fmt::join(items.first(items.size() - 1), ", "), last, items.back());
}

void throw_refusal(fmt::string_view format, fmt::format_args arguments) {
  throw Error(ANYATTN_INVALID_ARGUMENT, fmt::vformat(format, arguments));
}

}  // namespace anyattn::core
