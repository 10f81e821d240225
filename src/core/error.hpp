#pragma once

#include <anyattn/anyattn.h>

#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace anyattn::core {

// Thrown anywhere in the library; the C entry points turn it into a status.
class Error : public std::runtime_error {
 public:
  Error(anyattn_status status, const std::string& message) : std::runtime_error(message), status_(status) {}

  [[nodiscard]] anyattn_status status() const { return status_; }

 private:
  anyattn_status status_;
};

std::string shortest_decimal(double value);

// Joins strings and numbers into a message.
template <class... Pieces>
std::string text(const Pieces&... pieces) {
  std::string result;
  const auto append = [&]<class Piece>(const Piece& piece) {
    if constexpr (std::is_floating_point_v<Piece>) {
      result += shortest_decimal(piece);
    } else if constexpr (std::is_integral_v<Piece>) {
      result += std::to_string(piece);
    } else {
      result += piece;
    }
  };
  (append(pieces), ...);
  return result;
}

// "a, b and c", with `last` in place of " and ".
std::string listed(std::span<const std::string> items, std::string_view last = " and ");

// A refusal names the argument, its value and the rule.
template <class... Pieces>
[[noreturn]] void refuse(const Pieces&... pieces) {
  throw Error(ANYATTN_INVALID_ARGUMENT, text(pieces...));
}

}  // namespace anyattn::core
