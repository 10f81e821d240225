// This file describes a pass over XLA's buffers. It serves JAX's tracing and XLA's threads alike, and needs no GIL.
#pragma once

#include <anyattn/anyattn.h>

#include <anyattn/options.hpp>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace anyattn::python::xla {

// Returns the attribute in which a compiled program keeps the options: the C struct, and then any kernel's name. That
// struct begins with its size and only grows, so later releases can read it.
std::string packed(const Options& options);

class Problem {
 public:
  Problem(bool backward, std::string_view packed_options);
  Problem(const Problem&) = delete;  // The options point into `kernel_`.
  Problem& operator=(const Problem&) = delete;
  ~Problem() = default;

  // Describes a row-major buffer as the operand of this name. `data` is null while JAX traces.
  void add(std::string_view name, anyattn_dtype dtype, std::span<const int64_t> shape, void* data);

  // JAX has no 64-bit integers by default, so such an operand comes as its low and high 32 bits.
  void add_words(std::string_view name, std::span<const int64_t> shape, void* data);

  [[nodiscard]] int32_t pass() const { return pass_; }
  [[nodiscard]] const anyattn_options& options() const { return options_; }
  [[nodiscard]] anyattn_operands operands() const;

 private:
  int32_t pass_;
  std::string kernel_;
  anyattn_options options_{};
  anyattn_operands operands_{};
};

}  // namespace anyattn::python::xla
