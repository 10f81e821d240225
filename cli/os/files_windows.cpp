#include <windows.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <system_error>
#include <vector>

#include "cli/os/files.hpp"

namespace anyattn::cli::os {

namespace fs = std::filesystem;

namespace {

using Handle = std::unique_ptr<void, decltype(&CloseHandle)>;

constexpr DWORD kShareAll = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

[[noreturn]] void fail(DWORD cause = GetLastError()) {
  throw std::system_error(static_cast<int>(cause), std::system_category());
}

Handle open_file(const fs::path& path, DWORD access, DWORD sharing, DWORD disposition = OPEN_EXISTING,
                 SECURITY_ATTRIBUTES* security = nullptr) {
  const HANDLE handle = CreateFileW(path.c_str(), access, sharing, security, disposition, 0, nullptr);
  if (handle == INVALID_HANDLE_VALUE) fail();
  return {handle, CloseHandle};
}

// The result is empty if there is no such file, or if its file system has no access lists.
std::vector<std::byte> access_list_of(const fs::path& path) {
  DWORD bytes = 0;
  GetFileSecurityW(path.c_str(), DACL_SECURITY_INFORMATION, nullptr, 0, &bytes);
  std::vector<std::byte> descriptor(bytes);
  if (!GetFileSecurityW(path.c_str(), DACL_SECURITY_INFORMATION, descriptor.data(), bytes, &bytes)) descriptor.clear();
  return descriptor;
}

// The system removes a file that is so marked when it is closed, however the process ends.
bool mark_for_removal(const Handle& file, bool is_removed) {
  FILE_DISPOSITION_INFO disposition{is_removed};
  return SetFileInformationByHandle(file.get(), FileDispositionInfo, &disposition, sizeof disposition);
}

// Ctrl-C waits while this is held, which is while a temporary file exists without that mark.
std::mutex unmarked;

BOOL WINAPI end_when_marked(DWORD /*event*/) {
  const std::scoped_lock lock(unmarked);
  return TerminateProcess(GetCurrentProcess(), STATUS_CONTROL_C_EXIT);
}

}  // namespace

// mingw-w64's std::filesystem does not follow links, and fails on the prefix that the system puts before a path.
fs::path resolved(const fs::path& path) {
  if (GetFileAttributesW(path.c_str()) == INVALID_FILE_ATTRIBUTES) {
    if (GetLastError() == ERROR_INVALID_NAME) fail();
    return fs::absolute(path);
  }
  if (!fs::is_regular_file(path)) return fs::absolute(path);
  const Handle file = open_file(path, 0, kShareAll);
  std::wstring name(UNICODE_STRING_MAX_CHARS, L'\0');
  name.resize(GetFinalPathNameByHandleW(file.get(), name.data(), static_cast<DWORD>(name.size()), 0));
  if (name.empty()) return fs::absolute(path);  // Some drives, such as those in memory, cannot tell.
  return name.starts_with(LR"(\\?\UNC\)") ? L"\\" + name.substr(7) : name.substr(4);
}

// This also fails if another program has the file open, which would keep it from being replaced.
void require_writable(const fs::path& path) { open_file(path, GENERIC_WRITE | DELETE, kShareAll); }

std::shared_ptr<void> map_file(const fs::path& path, size_t size) {
  const Handle file = open_file(path, GENERIC_READ, kShareAll);
  const Handle mapping(CreateFileMappingW(file.get(), nullptr, PAGE_READONLY, 0, 0, nullptr), CloseHandle);
  if (!mapping) fail();
  void* address = MapViewOfFile(mapping.get(), FILE_MAP_READ, 0, 0, size);
  if (address == nullptr) fail();
  return {address, UnmapViewOfFile};
}

struct Replacement::State {
  fs::path path, target;
  Handle file{nullptr, CloseHandle};

  [[noreturn]] void remove_and_fail() {
    const DWORD cause = GetLastError();
    file.reset();
    DeleteFileW(path.c_str());
    fail(cause);
  }
};

Replacement::Replacement(const fs::path& path, const fs::path& target)
    : state_(new State{.path = path, .target = target}) {
  [[maybe_unused]] static const BOOL registered = SetConsoleCtrlHandler(end_when_marked, TRUE);
  std::vector<std::byte> access_list = access_list_of(target);
  SECURITY_ATTRIBUTES security{sizeof security, access_list.empty() ? nullptr : access_list.data(), FALSE};
  const std::scoped_lock lock(unmarked);
  state_->file = open_file(path, GENERIC_WRITE | DELETE, 0, CREATE_NEW, &security);
  if (!mark_for_removal(state_->file, true)) state_->remove_and_fail();
}

Replacement::~Replacement() = default;

void Replacement::write(std::span<const std::byte> bytes) {
  constexpr size_t kMostAtOnce = size_t{1} << 24U;
  for (DWORD written = 0; !bytes.empty(); bytes = bytes.subspan(written)) {
    const auto count = static_cast<DWORD>(std::min(bytes.size(), kMostAtOnce));
    if (!WriteFile(state_->file.get(), bytes.data(), count, &written, nullptr)) fail();
  }
}

void Replacement::commit() {
  if (!FlushFileBuffers(state_->file.get())) fail();
  const std::scoped_lock lock(unmarked);
  if (!mark_for_removal(state_->file, false)) fail();
  state_->file.reset();
  if (!MoveFileExW(state_->path.c_str(), state_->target.c_str(), MOVEFILE_REPLACE_EXISTING)) state_->remove_and_fail();
}

}  // namespace anyattn::cli::os
