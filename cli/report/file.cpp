#include "cli/report/file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <anyattn/device.hpp>
#include <nlohmann/json.hpp>
#include <span>

#include "cli/files/disk.hpp"
#include "cli/files/paths.hpp"
#include "cli/os/system.hpp"

namespace anyattn::cli {
namespace {

constexpr size_t kMostFaultLines = 100;  // The report must fit in a comment on an issue.

// The system's messages name files, whose folders may name the user. A folder's name may hold spaces, so this drops all
// from the start of a path to the last separator before a colon.
std::string without_folders(std::string line) {
  constexpr std::string_view kSeparators = "/\\";
  for (size_t first = 0; (first = line.find_first_of(kSeparators, first)) != std::string::npos; ++first) {
    const bool has_drive = first > 0 && line[first - 1] == ':';
    if (first > 0 && !has_drive && std::string_view(" '\"(=").find(line[first - 1]) == std::string_view::npos) continue;
    const size_t last = line.find_last_of(kSeparators, line.find(':', first));
    if (last > first) line.replace(first, last - first, "...");
  }
  return line;
}

}  // namespace

ReportFile::ReportFile(const std::string& path, Console& console) : path_(path), console_(console) {
  concerning(path, [&] { write("UNFINISHED"); });
}

void ReportFile::step(const std::string& what, const std::function<void()>& work) {
  std::unique_lock lock(mutex_);
  running_.insert(what);
  write("UNFINISHED: if the command has ended, then it crashed or was stopped");
  lock.unlock();
  try {
    work();
  } catch (const std::exception& error) {
    fail(fmt::format("FAIL {}: {}", what, error.what()), Exit::failed);
  }
  lock.lock();
  running_.erase(what);
}

void ReportFile::note(const std::string& line) {
  const std::scoped_lock lock(mutex_);
  if (is_concluded_ || std::ranges::count(notes_, line) > 0) return;
  notes_.push_back(line);
  console_.line(line);
}

void ReportFile::fail(const std::string& line, Exit exit) {
  const std::scoped_lock lock(mutex_);
  if (is_concluded_) return;
  notes_.push_back(line);
  console_.notice(line);
  exit_ = std::max(exit_, exit);
}

void ReportFile::add(const testkit::Outcome& outcome) {
  const std::scoped_lock lock(mutex_);
  cases_.add(outcome);
}

void ReportFile::write(const std::string& state) {
  if (is_concluded_) return;
  std::vector<std::string> lines{fmt::format("anyattn {} on {}", version(), os::system_version()), state};
  for (const std::string& what : running_) lines.push_back("  while " + what);
  lines.emplace_back();
  lines.insert(lines.end(), notes_.begin(), notes_.end());

  const size_t faults = case_text_.lines.size();
  cases_.print_summary(stopwatch_.seconds());
  lines.emplace_back();
  for (const std::string& line : std::span(case_text_.lines).subspan(faults)) {
    if (!line.starts_with("  --json")) lines.push_back(line);
  }
  case_text_.lines.resize(faults);
  lines.insert(lines.end(), case_text_.lines.begin(),
               case_text_.lines.begin() + std::min<ptrdiff_t>(std::ssize(case_text_.lines), kMostFaultLines));
  if (faults > kMostFaultLines) lines.push_back(fmt::format("and {} more faults", faults - kMostFaultLines));

  std::string text;
  for (const std::string& line : lines) text += printable(without_folders(line)) + '\n';
  OutputFile file(path_of(path_));
  file.write(std::as_bytes(std::span(text)));
  file.commit();
}

Exit ReportFile::conclude() {
  const std::scoped_lock lock(mutex_);
  if (is_concluded_) return exit_;
  std::string verdict = "PASSED";
  if (!running_.empty()) {
    exit_ = Exit::failed;
    verdict = "CUT SHORT: the device hung, or is very slow";
  } else if (exit_ != Exit::success || !cases_.succeeded()) {
    verdict = exit_ != Exit::success || !case_text_.lines.empty() ? "FAILED" : "NOTHING WAS CHECKED";
    exit_ = std::max(exit_, Exit::wrong_result);
  }
  write(verdict);
  is_concluded_ = true;
  console_.line(verdict);
  console_.line(fmt::format("Please read {}, and send it with the issue template \"GPU report\".", path_));
  console_.document({{"ok", exit_ == Exit::success}, {"report", path_}});
  return exit_;
}

}  // namespace anyattn::cli
