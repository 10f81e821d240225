// Flags as plain data, so that only main.cpp has to compile the argument parser.
#pragma once

#include <anyattn/options.hpp>
#include <anyattn/view.hpp>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace anyattn::cli {

// Each throws a Refusal that says what would be right.
void parse(const std::string& text, int32_t& value);
void parse(const std::string& text, uint64_t& value);
void parse(const std::string& text, double& value);
void parse(const std::string& text, std::string& value);
void parse(const std::string& text, DType& value);
void parse(const std::string& text, Layout& value);
void parse(const std::string& text, Pass& value);

template <typename T>
void parse(const std::string& text, std::optional<T>& value) {
  parse(text, value.emplace());
}

template <typename T>
void parse(const std::string& text, std::vector<T>& values) {
  parse(text, values.emplace_back());
}

std::string name_of(Layout layout);
std::string name_of(Pass pass);

// Writes into a variable that outlives it. A name without dashes is a positional argument.
struct Flag {
  enum class Values : uint8_t { none, one, list };

  Flag(std::string flag_names, bool& on, std::string help_text)
      : names(std::move(flag_names)), help(std::move(help_text)), set([&on](const std::string&) { on = true; }) {}

  // A vector takes values separated by commas, and its flag may be repeated.
  template <typename T>
  Flag(std::string flag_names, std::string value_text, T& value, std::string help_text)
      : names(std::move(flag_names)),
        value_name(std::move(value_text)),
        help(std::move(help_text)),
        values(values_of(value)),
        set([&value](const std::string& text) { parse(text, value); }) {}

  std::string names;  // "-o,--output"
  std::string value_name;
  std::string help;
  Values values = Values::none;
  std::function<void(const std::string&)> set;

 private:
  static Values values_of(const auto& /*value*/) { return Values::one; }
  template <typename T>
  static Values values_of(const std::vector<T>& /*value*/) {
    return Values::list;
  }
};

// One section of --help.
struct FlagGroup {
  std::string title;
  std::vector<Flag> flags;
};

}  // namespace anyattn::cli
