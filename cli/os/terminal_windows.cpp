#include <windows.h>
// It must follow windows.h.
#include <shellapi.h>

#include <iostream>
#include <memory>
#include <sstream>

#include "cli/os/terminal.hpp"

namespace anyattn::cli::os {
namespace {

// A console would read bytes in its own code page, and changing that would outlast the command.
class ConsoleBuffer final : public std::stringbuf {
 public:
  explicit ConsoleBuffer(HANDLE console) : console_(console) {}

 private:
  int sync() override {
    const std::string text = str();
    str("");
    std::wstring wide(text.size(), L'\0');
    const auto bytes = static_cast<int>(text.size());
    const DWORD length = MultiByteToWideChar(CP_UTF8, 0, text.data(), bytes, wide.data(), bytes);
    DWORD written = 0;
    return length == 0 || WriteConsoleW(console_, wide.data(), length, &written, nullptr) ? 0 : -1;
  }

  HANDLE console_;
};

class NullBuffer final : public std::streambuf {
  int_type overflow(int_type byte) override { return traits_type::not_eof(byte); }
};

// The buffers are never freed, since the streams are flushed at exit.
void prepare(std::ostream& stream, DWORD standard_handle) {
  const HANDLE handle = GetStdHandle(standard_handle);
  if (DWORD mode = 0; GetConsoleMode(handle, &mode)) {
    stream.rdbuf(new ConsoleBuffer(handle));
  } else if (GetFileType(handle) == FILE_TYPE_UNKNOWN) {
    stream.rdbuf(new NullBuffer);
  }
}

}  // namespace

// argv has lost the letters that the system's code page lacks, so this reads the command line again.
std::vector<std::string> arguments(int /*argc*/, char** /*argv*/) {
  int count = 0;
  const std::unique_ptr<wchar_t*[], decltype(&LocalFree)> wide(CommandLineToArgvW(GetCommandLineW(), & count),
                                                               LocalFree);
  std::vector<std::string> all;
  for (int index = 1; index < count; ++index) {
    const int bytes = WideCharToMultiByte(CP_UTF8, 0, wide[index], -1, nullptr, 0, nullptr, nullptr);
    char* const text = all.emplace_back(bytes - 1, '\0').data();
    WideCharToMultiByte(CP_UTF8, 0, wide[index], -1, text, bytes, nullptr, nullptr);
  }
  return all;
}

void prepare_streams() {
  prepare(std::cout, STD_OUTPUT_HANDLE);
  prepare(std::cerr, STD_ERROR_HANDLE);
}

bool can_redraw_stderr() {
  const HANDLE handle = GetStdHandle(STD_ERROR_HANDLE);
  DWORD mode = 0;
  return GetConsoleMode(handle, &mode) && SetConsoleMode(handle, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
}

}  // namespace anyattn::cli::os
