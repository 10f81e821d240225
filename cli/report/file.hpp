#pragma once

#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "cli/check_report.hpp"
#include "cli/failure.hpp"
#include "cli/stopwatch.hpp"

namespace anyattn::cli {

// This is the file of `anyattn check --report`. It is replaced whole before each step, so after a crash of the driver,
// or of the machine, it holds all that was found and names what was running. Threads may share it.
class ReportFile {
 public:
  // Refuses a path that cannot be written.
  ReportFile(const std::string& path, Console& console);

  // Does `work`, during which the file says that `what` is running.
  void step(const std::string& what, const std::function<void()>& work);

  // Adds a line, unless the report has it already.
  void note(const std::string& line);
  // Notes a fault outside the cases. The command's exit code is the highest that it is given.
  void fail(const std::string& line, Exit exit);
  void add(const testkit::Outcome& outcome);

  // Writes the file for the last time, and tells the user. Any step that is still running counts as a failure.
  Exit conclude();

 private:
  void write(const std::string& state);

  std::string path_;
  Console& console_;
  std::mutex mutex_;
  const Stopwatch stopwatch_;
  std::vector<std::string> notes_;
  std::set<std::string> running_;
  Transcript case_text_;
  Console case_console_{case_text_};
  CheckReport cases_{case_console_};
  Exit exit_ = Exit::success;
  bool is_concluded_ = false;
};

}  // namespace anyattn::cli
