#include "cli/json.hpp"

#include <nlohmann/json.hpp>

#include "cli/failure.hpp"

namespace anyattn::cli {
namespace {

constexpr int kDeepestNesting = 32;
constexpr int kMostValues = 1'000'000;

// A parsed value takes some hundred bytes, so the text is measured first.
void require_modest(std::string_view text) {
  int64_t depth = 0;
  int values = 0;
  bool quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '\\') ++at;
    if (letter == '"') quoted = !quoted;
    if (quoted) continue;
    const bool opens = letter == '[' || letter == '{';
    if (letter == ']' || letter == '}') --depth;
    if (opens && ++depth > kDeepestNesting) refuse("JSON is nested more than ", kDeepestNesting, " deep");
    if ((opens || letter == ',') && ++values > kMostValues) refuse("JSON holds more than ", kMostValues, " values");
  }
}

Json from_library(const nlohmann::json& source) {
  if (source.is_boolean()) return source.get<bool>();
  if (source.is_number_unsigned()) return source.get<uint64_t>();
  if (source.is_number_integer()) return source.get<int64_t>();
  if (source.is_number_float()) return source.get<double>();
  if (source.is_string()) return source.get<std::string>();
  if (source.is_array()) {
    Json::Array items;
    for (const auto& item : source) items.push_back(from_library(item));
    return items;
  }
  if (source.is_object()) {
    Json::Object members;
    for (const auto& [key, item] : source.items()) members.emplace_back(key, from_library(item));
    return members;
  }
  return {};
}

struct ToLibrary {
  nlohmann::ordered_json operator()(const auto& scalar) const { return scalar; }

  nlohmann::ordered_json operator()(const Json::Array& items) const {
    auto result = nlohmann::ordered_json::array();
    for (const Json& item : items) result.push_back(std::visit(*this, item.value()));
    return result;
  }

  nlohmann::ordered_json operator()(const Json::Object& members) const {
    auto result = nlohmann::ordered_json::object();
    for (const auto& [key, item] : members) result[key] = std::visit(*this, item.value());
    return result;
  }
};

}  // namespace

Json Json::parse(std::string_view text) {
  require_modest(text);
  try {
    return from_library(nlohmann::json::parse(text));
  } catch (const nlohmann::json::parse_error& error) {
    refuse("JSON is malformed at byte ", error.byte);
  } catch (const nlohmann::json::out_of_range&) {
    refuse("JSON holds a number that is too large");
  }
}

std::string Json::dump(int indent) const {
  return std::visit(ToLibrary{}, value_).dump(indent, ' ', true, nlohmann::json::error_handler_t::replace);
}

const Json& Json::operator[](std::string_view key) const {
  static const Json absent;
  if (const auto* members = get_if<Object>()) {
    for (const auto& [name, member] : *members) {
      if (name == key) return member;
    }
  }
  return absent;
}

}  // namespace anyattn::cli
