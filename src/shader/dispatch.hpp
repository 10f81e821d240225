// Cuts jobs into dispatches that fit a device's limits. It is pure, and needs no device.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "shader/job.hpp"

namespace anyattn::shader {

struct Limits {
  uint64_t binding_bytes = 0;
  double work_per_submission = 0;  // in a job's units; a system's watchdog kills work that runs for seconds
};

// The bytes of a buffer that a binding must cover.
struct Window {
  const char* name = "";
  void* handle = nullptr;  // null: none
  int64_t begin = 0;       // a multiple of drivers::kBindingAlignment; negative if the tensor begins before its buffer
  int64_t end = 0;
};

struct Dispatch {
  drivers::Pipeline pipeline;
  Params params{};
  std::array<Window, drivers::kStorageBindings> windows{};
  uint32_t groups = 0;
  double work = 0;
  bool may_overlap = false;
};

// Refuses, by name, a tensor that no cut brings within one binding.
std::vector<Dispatch> dispatches_of(const Schedule& schedule, std::span<const core::Buffer> buffers,
                                    const Limits& limits);

}  // namespace anyattn::shader
