#include "cli/files/header.hpp"

#include <cstdint>
#include <nlohmann/json.hpp>
#include <utility>

#include "cli/failure.hpp"

namespace anyattn::cli {
namespace {

constexpr int kDeepestNesting = 32;
constexpr int kMostValues = 1'000'000;

// A parsed value takes many times the bytes of its text, so the text is measured first. The parser's callback could
// count as well, but makes the time quadratic in the number of objects.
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
    if (opens && ++depth > kDeepestNesting) refuse("JSON is nested more than {} deep", kDeepestNesting);
    if ((opens || letter == ',') && ++values > kMostValues) refuse("JSON holds more than {} values", kMostValues);
  }
}

}  // namespace

nlohmann::json parse_header(std::string_view text) {
  require_modest(text);
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::parse_error& error) {
    refuse("JSON is malformed at byte {}", error.byte);
  } catch (const nlohmann::json::out_of_range&) {
    refuse("JSON holds a number that is too large");
  }
}

Shape sizes_in(const nlohmann::json& header, const char* key) {
  if (!header.contains(key) || !header[key].is_array()) refuse("the header has no list named {}", key);
  Shape sizes;
  for (const nlohmann::json& item : header[key]) {
    const bool is_size = item.is_number_unsigned() && std::in_range<int64_t>(item.get<uint64_t>());
    if (!is_size) refuse("{} holds {}, which is not a size", key, item.dump());
    sizes.push_back(item.get<int64_t>());
  }
  return sizes;
}

}  // namespace anyattn::cli
