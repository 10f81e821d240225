#include <windows.h>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "os/machine.hpp"

namespace anyattn::os {
namespace {

int64_t reported_second_level_cache_bytes() {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(bytes / sizeof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION));
  GetLogicalProcessorInformation(parts.data(), &bytes);
  const auto found = std::ranges::find_if(
      parts, [](const auto& part) { return part.Relationship == RelationCache && part.Cache.Level == 2; });
  return found == parts.end() ? 0 : found->Cache.Size;
}

}  // namespace

std::string processor_name() {
  std::array<char, 256> name{};
  auto bytes = static_cast<DWORD>(name.size());
  if (RegGetValueA(HKEY_LOCAL_MACHINE, R"(HARDWARE\DESCRIPTION\System\CentralProcessor\0)", "ProcessorNameString",
                   RRF_RT_REG_SZ, nullptr, name.data(), &bytes) != ERROR_SUCCESS) {
    return "CPU";
  }
  const std::string padded = name.data();
  return padded.substr(0, padded.find_last_not_of(' ') + 1);
}

int64_t second_level_cache_bytes() {
  static const int64_t reported = reported_second_level_cache_bytes();
  return reported > 0 ? reported : kUsualSecondLevelCacheBytes;
}

// The mask is empty for a process whose threads lie in several groups of 64 processors.
int available_cpus() {
  DWORD_PTR process = 0;
  DWORD_PTR system = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &process, &system);
  return process != 0 ? std::popcount(process) : static_cast<int>(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
}

// A new thread takes the process's affinity anyway.
void give_process_affinity(std::thread::native_handle_type /*thread*/) {}

bool obtain_tile_registers() {
  constexpr DWORD64 kTileConfigurationAndData = DWORD64{3} << 17U;
  return (GetEnabledXStateFeatures() & kTileConfigurationAndData) == kTileConfigurationAndData;
}

}  // namespace anyattn::os
