// A device without pointers names its buffers by handles. The core adds offsets to those to judge alignment and
// overlap, so each stands for a range of addresses that no other buffer has, above all of the host's.
#pragma once

#include <cstdint>

#include "core/operand.hpp"
#include "core/rounding.hpp"

namespace anyattn::core {

inline constexpr uintptr_t kHandleAlignment = 256;

#ifdef __wasm32__
// The heap takes the lower half of the pointers. The rest are too few for ranges, so a handle is an address's top half.
inline constexpr uintptr_t kFirstHandle = uintptr_t{1} << 31U;

inline uintptr_t distance_to_next_handle(uint64_t /*bytes*/) { return kHandleAlignment; }

inline uint64_t address_of(const Buffer& buffer) {
  const uint64_t handle = reinterpret_cast<uintptr_t>(buffer.handle);
  return (handle < kFirstHandle ? handle : handle << 32U) + buffer.byte_offset;
}
#else
inline constexpr uintptr_t kFirstHandle = uintptr_t{1} << 60U;

inline uintptr_t distance_to_next_handle(uint64_t bytes) { return round_up(bytes + 1, kHandleAlignment); }

inline uint64_t address_of(const Buffer& buffer) {
  return reinterpret_cast<uintptr_t>(buffer.handle) + buffer.byte_offset;
}
#endif

}  // namespace anyattn::core
