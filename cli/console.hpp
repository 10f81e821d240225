// A command prints only through the console. Results go to stdout, as text or as one JSON document; the rest goes to
// stderr.
#pragma once

#include <cstddef>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace anyattn::cli {

// The documents keep their keys in the order of insertion.
using Json = nlohmann::ordered_json;

// This is what a command would have printed as its result, in both forms.
struct Transcript {
  std::vector<std::string> lines;
  std::shared_ptr<const Json> document;
};

class Console {
 public:
  explicit Console(bool json) : json_(json) {}
  // This console prints nothing.
  explicit Console(Transcript& transcript) : json_(false), transcript_(&transcript) {}
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console() { erase_progress(); }

  // A command gives its result in both forms, and the one that the user chose is printed.
  void line(std::string_view text);
  void document(const Json& result);

  void notice(std::string_view text);
  void error(std::string_view text);

  // Shows "[3/20] what" on a terminal, until the next thing is printed.
  void progress(size_t done, size_t total, std::string_view what);

 private:
  void erase_progress();

  bool json_;
  Transcript* transcript_ = nullptr;
  bool showing_progress_ = false;
};

// A table has columns of fixed widths, so that each row can be printed as soon as it is known.
class Table {
 public:
  struct Column {
    std::string title;
    int width;  // A negative width aligns the column to the left.
  };

  // Prints the titles.
  Table(Console& console, std::vector<Column> columns);

  void row(const std::vector<std::string>& cells);

 private:
  Console& console_;
  std::vector<Column> columns_;
};

}  // namespace anyattn::cli
