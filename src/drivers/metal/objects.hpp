// This file brings in Apple's metal-cpp. By its rules of ownership, a result of alloc, new or copy is ours
// (NS::TransferPtr), and any other lives until its pool drains, unless we retain it (NS::RetainPtr).
#pragma once

#include <Metal/Metal.hpp>
#include <string>

#include "core/error.hpp"
#include "drivers/driver.hpp"

namespace anyattn::drivers::metal {

template <class Object>
using Owned = NS::SharedPtr<Object>;

template <class Object>
Owned<Object> create() {
  return NS::TransferPtr(Object::alloc()->init());
}

// The caller's thread may have no autorelease pool, so every way into Metal begins with one.
class Pool {
  Owned<NS::AutoreleasePool> pool_ = create<NS::AutoreleasePool>();
};

inline std::string text_of(const NS::String* string) { return string == nullptr ? "" : string->utf8String(); }

inline core::Error failure(const std::string& doing, const NS::Error* error,
                           anyattn_status status = ANYATTN_DEVICE_ERROR) {
  const std::string cause = error == nullptr ? "" : ": " + text_of(error->localizedDescription());
  return {status, fmt::format("Metal failed while {}{}", doing, cause)};
}

inline MTL::Buffer* handle_of(const Binding& binding) { return static_cast<MTL::Buffer*>(binding.memory.get()); }

// driver.cpp defines this.
std::unique_ptr<Driver> open(Owned<MTL::CommandQueue> queue);

}  // namespace anyattn::drivers::metal
