// Finds out whether tensors share memory. They may interleave without sharing any, as the slices of a fused QKV do.
#pragma once

#include <cstdint>

#include "core/tensor_check.hpp"

namespace anyattn::core {

// A footprint is the addresses from a tensor's lowest byte to past its highest. An empty tensor has none.
struct Footprint {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  [[nodiscard]] bool meets(const Footprint& other) const { return begin < other.end && other.begin < end; }
};

Footprint footprint_of(const NamedTensor& given);

// Refuses an output that shares a byte with another tensor.
void require_separate(const NamedTensor& output, const NamedTensor& other);

}  // namespace anyattn::core
