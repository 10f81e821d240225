// At every C entry point, exceptions become statuses, and structs of any release become ours.
#pragma once

#include <anyattn/anyattn.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "core/backend.hpp"
#include "core/error.hpp"

struct anyattn_device {  // NOLINT(readability-identifier-naming): the C ABI names it
  std::shared_ptr<anyattn::core::Device> device;
};

namespace anyattn::api {

// Records the exception in flight for anyattn_last_error.
anyattn_status status_of_current_exception() noexcept;

template <class Body>
anyattn_status guarded(const Body& body) noexcept {
  try {
    body();
    return ANYATTN_OK;
  } catch (...) {
    return status_of_current_exception();
  }
}

template <class Pointee>
Pointee& required(Pointee* pointer, const char* name) {
  if (pointer == nullptr) core::refuse("{} is null", name);
  return *pointer;
}

void require_struct_size(size_t size, const char* name);

// Fields that the caller's header lacks read as zero. Fields that we lack must be zero, or they would be ignored.
template <class Struct>
Struct current_form(const Struct* given, const char* name) {
  Struct result{};
  if (given == nullptr) return result;
  require_struct_size(given->size, name);
  std::memcpy(&result, given, std::min(given->size, sizeof result));
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  for (size_t index = sizeof result; index < given->size; ++index) {
    if (bytes[index] != 0) core::refuse("{} sets a field that anyattn {} does not have", name, anyattn_version());
  }
  return result;
}

}  // namespace anyattn::api
