// A JSON value that is quick to compile: only json.cpp includes the library that reads and writes the text.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace anyattn::cli {

class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;  // written in this order
  using Value = std::variant<std::nullptr_t, bool, int64_t, uint64_t, double, std::string, Array, Object>;

  Json() = default;
  Json(bool value) : value_(value) {}
  Json(std::signed_integral auto value) : value_(int64_t{value}) {}
  Json(std::unsigned_integral auto value) : value_(uint64_t{value}) {}
  Json(double value) : value_(value) {}  // written as null unless finite
  Json(const char* value) : value_(std::string(value)) {}
  Json(std::string value) : value_(std::move(value)) {}
  Json(Array value) : value_(std::move(value)) {}
  Json(Object value) : value_(std::move(value)) {}
  template <typename T>
  Json(const std::vector<T>& values) : value_(Array(values.begin(), values.end())) {}
  template <typename T>
  Json(const std::optional<T>& value) : Json(value ? Json(*value) : Json()) {}

  // Throws a Refusal. Integers from 0 up are read as uint64_t.
  static Json parse(std::string_view text);

  // On one line by default. Bytes that are not UTF-8 become U+FFFD, and all beyond ASCII is escaped.
  [[nodiscard]] std::string dump(int indent = -1) const;

  [[nodiscard]] const Value& value() const { return value_; }

  // Null when the value has another type.
  template <typename T>
  [[nodiscard]] const T* get_if() const {
    return std::get_if<T>(&value_);
  }

  // A null value when this is no object or lacks the key.
  const Json& operator[](std::string_view key) const;

 private:
  Value value_;
};

}  // namespace anyattn::cli
