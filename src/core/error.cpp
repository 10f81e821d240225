#include "core/error.hpp"

#include <array>
#include <charconv>

namespace anyattn::core {

std::string shortest_decimal(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

std::string listed(std::span<const std::string> items, std::string_view last) {
  std::string result;
  for (size_t index = 0; index < items.size(); ++index) {
    if (index > 0) result += index + 1 == items.size() ? last : ", ";
    result += items[index];
  }
  return result;
}

}  // namespace anyattn::core
