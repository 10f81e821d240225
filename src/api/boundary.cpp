#include "api/boundary.hpp"

#include <array>
#include <exception>
#include <new>
#include <string_view>

namespace anyattn::api {
namespace {

// The buffer is fixed, because it must also report that memory ran out.
thread_local std::array<char, 2048> last_error{};

anyattn_status recorded(anyattn_status status, std::string_view message) {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

}  // namespace

anyattn_status status_of_current_exception() noexcept {
  try {
    throw;
  } catch (const core::Error& error) {
    return recorded(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return recorded(ANYATTN_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return recorded(ANYATTN_INTERNAL_ERROR, error.what());
  } catch (...) {
    return recorded(ANYATTN_INTERNAL_ERROR, "an unknown exception was thrown");
  }
}

void require_struct_size(size_t size, const char* name) {
  constexpr size_t kLargestPlausible = 1 << 16;
  if (size < sizeof size || size % sizeof size != 0 || size > kLargestPlausible) {
    core::refuse("{}.size is {}, but must be the struct's sizeof", name, size);
  }
}

}  // namespace anyattn::api

const char* anyattn_last_error() { return anyattn::api::last_error.data(); }

const char* anyattn_version() { return ANYATTN_VERSION_STRING; }
