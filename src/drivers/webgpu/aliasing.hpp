// WebGPU has rules for bindings that share a buffer. Within one dispatch a buffer must be read-only in all of its
// bindings or writable in all, and writable ranges must not overlap. Nothing here depends on wgpu-native.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "drivers/driver.hpp"

namespace anyattn::drivers::webgpu {

enum class Access : uint8_t { none, read, write };
using Accesses = std::array<Access, kStorageBindings>;

// Returns how the program's WGSL declares each storage binding.
Accesses accesses_of(const Program& program);

// Aliasing makes any command obey those rules, by moving some of its bindings to spare buffers. It also moves those
// that end within a vector of 16 bytes, as they may at the end of a page's own buffer.
class Aliasing {
 public:
  // The driver allocates the spare buffers, and compiles the program that copies.
  explicit Aliasing(Driver& driver) : driver_(driver) {}

  // Returns commands that in this order have the effect of the given one. One that breaks no rule is returned as it is.
  std::vector<Command> resolved(const Command& command);

 private:
  Binding spare(size_t slot, uint64_t bytes);
  Command transfer(const Binding& from, const Binding& to, bool is_xor);

  Driver& driver_;
  std::map<const Program*, Accesses> accesses_;
  Bindings spares_;
};

}  // namespace anyattn::drivers::webgpu
