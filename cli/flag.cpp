#include "cli/flag.hpp"

#include <charconv>
#include <initializer_list>
#include <limits>
#include <map>
#include <sstream>
#include <system_error>

#include "cli/failure.hpp"

namespace anyattn::cli {
namespace {

template <typename Integer>
void parse_integer(const std::string& text, Integer& value) {
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error == std::errc() && stop == end) return;
  using Limits = std::numeric_limits<Integer>;
  refuse('"', text, "\" is not a whole number from ", Limits::min(), " to ", Limits::max());
}

template <typename Enum>
Enum chosen(const std::string& text, std::initializer_list<Enum> choices) {
  std::vector<std::string> names;
  for (const Enum choice : choices) {
    if (names.emplace_back(name_of(choice)) == lowercase(text)) return choice;
  }
  refuse('"', text, "\" is not one of ", joined(names));
}

}  // namespace

void parse(const std::string& text, int32_t& value) { parse_integer(text, value); }
void parse(const std::string& text, uint64_t& value) { parse_integer(text, value); }

void parse(const std::string& text, double& value) {
  std::istringstream stream(text);
  if (!(stream >> value) || !stream.eof()) refuse('"', text, "\" is not a finite number");
}

void parse(const std::string& text, std::string& value) { value = text; }

void parse(const std::string& text, DType& value) {
  const std::map<std::string, DType> synonyms = {{"fp32", DType::f32}, {"float32", DType::f32},
                                                 {"fp16", DType::f16}, {"float16", DType::f16},
                                                 {"half", DType::f16}, {"bfloat16", DType::bf16}};
  const auto synonym = synonyms.find(lowercase(text));
  value = synonym != synonyms.end() ? synonym->second : chosen(text, {DType::f32, DType::f16, DType::bf16});
}

void parse(const std::string& text, Layout& value) { value = chosen(text, {Layout::bhsd, Layout::bshd}); }
void parse(const std::string& text, Pass& value) { value = chosen(text, {Pass::forward, Pass::backward}); }

std::string name_of(Layout layout) { return layout == Layout::bhsd ? "bhsd" : "bshd"; }
std::string name_of(Pass pass) { return pass == Pass::forward ? "forward" : "backward"; }

}  // namespace anyattn::cli
