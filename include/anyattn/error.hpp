#pragma once

#include <anyattn/anyattn.h>

#include <stdexcept>
#include <string>

namespace anyattn {

class Error : public std::runtime_error {
 public:
  Error(anyattn_status status, const std::string& message) : std::runtime_error(message), status_(status) {}

  [[nodiscard]] anyattn_status status() const { return status_; }

 private:
  anyattn_status status_;
};

// Turns a C call's failure into an exception.
inline void check(anyattn_status status) {
  if (status != ANYATTN_OK) throw Error(status, anyattn_last_error());
}

}  // namespace anyattn
