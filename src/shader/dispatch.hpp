// This file cuts jobs into dispatches that fit a device's limits. It is pure, and needs no device.
#pragma once

#include <array>
#include <span>
#include <string_view>
#include <vector>

#include "shader/job.hpp"

namespace anyattn::shader {

struct Limits {
  uint64_t binding_bytes = 0;
  // The unit is that of Job::work_per_item. A system's watchdog kills work that runs for seconds.
  double work_per_submission = 0;
};

// A binding must cover these bytes of a buffer.
struct ByteRange {
  std::string_view name;
  void* handle = nullptr;  // It is null for a binding that is not used.
  // This is a multiple of drivers::kBindingAlignment. It is negative if the tensor begins before its buffer.
  int64_t begin = 0;
  int64_t end = 0;
};

struct Dispatch {
  drivers::Pipeline pipeline;
  Params params{};
  std::array<ByteRange, drivers::kStorageBindings> ranges{};
  uint32_t groups = 0;
  double work = 0;
  bool may_overlap = false;
};

// Refuses, by name, a tensor that no cut brings within one binding.
std::vector<Dispatch> dispatches_of(const Schedule& schedule, std::span<const core::Buffer> buffers,
                                    const Limits& limits);

}  // namespace anyattn::shader
