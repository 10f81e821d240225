#include <windows.h>

#include "cli/os/system.hpp"

namespace anyattn::cli::os {

// GetVersionEx tells a program without a manifest that it runs on Windows 8.
std::string system_version() {
  auto* const address = reinterpret_cast<void*>(GetProcAddress(GetModuleHandleW(L"ntdll.dll"), "RtlGetVersion"));
  OSVERSIONINFOW version{};
  version.dwOSVersionInfoSize = sizeof version;
  if (address == nullptr || reinterpret_cast<LONG(WINAPI*)(OSVERSIONINFOW*)>(address)(&version) != 0) return "Windows";
  return "Windows build " + std::to_string(version.dwBuildNumber);
}

}  // namespace anyattn::cli::os
