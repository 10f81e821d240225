#include "cli/console.hpp"

#include <fmt/format.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <utility>

#include "cli/os/terminal.hpp"
#include "cli/text.hpp"

namespace anyattn::cli {

void Console::line(std::string_view text) {
  if (transcript_ != nullptr) transcript_->lines.emplace_back(text);
  if (json_ || transcript_ != nullptr) return;
  erase_progress();
  std::cout << printable(text) << '\n' << std::flush;
}

void Console::document(const Json& result) {
  if (transcript_ != nullptr) transcript_->document = std::make_shared<Json>(result);
  if (!json_) return;
  erase_progress();
  // Bytes that are not UTF-8 become U+FFFD, all beyond ASCII is escaped, and NaN and infinity become null.
  std::cout << result.dump(2, ' ', true, Json::error_handler_t::replace) << '\n' << std::flush;
}

void Console::notice(std::string_view text) {
  if (transcript_ != nullptr) return;
  erase_progress();
  std::cerr << "anyattn: " << printable(text) << '\n';
}

void Console::error(std::string_view text) {
  notice(fmt::format("error: {}", text));
  document({{"error", text}});
}

void Console::progress(size_t done, size_t total, std::string_view what) {
  if (transcript_ != nullptr || !os::can_redraw_stderr()) return;
  constexpr size_t kLongest = 60;  // A line that wraps could not be erased.
  erase_progress();
  std::cerr << fmt::format("[{}/{}] {}", done, total, printable(what.substr(0, kLongest)));
  showing_progress_ = true;
}

void Console::erase_progress() {
  if (std::exchange(showing_progress_, false)) std::cerr << "\r\x1b[K";
}

Table::Table(Console& console, std::vector<Column> columns) : console_(console), columns_(std::move(columns)) {
  std::vector<std::string> titles;
  titles.reserve(columns_.size());
  for (const Column& column : columns_) titles.push_back(column.title);
  row(titles);
}

void Table::row(const std::vector<std::string>& cells) {
  std::string text;
  for (size_t index = 0; index < cells.size(); ++index) {
    const int width = columns_.at(index).width;
    text += width < 0 ? fmt::format("{:<{}}  ", cells[index], -width) : fmt::format("{:>{}}  ", cells[index], width);
  }
  console_.line(text.substr(0, text.find_last_not_of(' ') + 1));
}

}  // namespace anyattn::cli
