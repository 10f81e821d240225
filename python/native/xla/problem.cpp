#include "problem.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <anyattn/error.hpp>
#include <anyattn/operands.hpp>
#include <cstring>

#include "../passes.hpp"

namespace anyattn::python::xla {
namespace {

[[noreturn]] void refuse(const std::string& message) { throw Error(ANYATTN_INVALID_ARGUMENT, message); }

}  // namespace

std::string packed(const Options& options) {
  anyattn_options fields = options.c();
  fields.kernel = nullptr;
  return std::string(reinterpret_cast<const char*>(&fields), sizeof fields) + options.kernel;
}

Problem::Problem(bool backward, std::string_view packed_options)
    : pass_(backward ? ANYATTN_BACKWARD : ANYATTN_FORWARD) {
  size_t size = 0;
  if (packed_options.size() >= sizeof size) std::memcpy(&size, packed_options.data(), sizeof size);
  if (size < sizeof size || size > std::min(packed_options.size(), sizeof options_)) {
    refuse("the program's options are damaged, or come from a later release of anyattn");
  }
  std::memcpy(&options_, packed_options.data(), size);
  kernel_ = packed_options.substr(size);
  options_.size = sizeof options_;
  options_.kernel = kernel_.empty() ? nullptr : kernel_.c_str();
  operands_.size = sizeof operands_;
}

void Problem::add(std::string_view name, anyattn_dtype dtype, std::span<const int64_t> shape, void* data) {
  const auto* operand = std::ranges::find(detail::kOperands, name, &detail::OperandTraits::name);
  if (operand == detail::kOperands.end()) refuse(fmt::format("there is no operand {}", name));
  if (shape.size() > ANYATTN_MAX_RANK) {
    refuse(fmt::format("{} has {} axes, but no operand has more than 4", name, shape.size()));
  }
  const auto rank = static_cast<int32_t>(shape.size());
  check(anyattn_tensor_contiguous(data, dtype, rank, shape.data(), &(operands_.*operand->field)));
}

void Problem::add_words(std::string_view name, std::span<const int64_t> shape, void* data) {
  if (shape.empty() || shape.back() != 2) refuse(fmt::format("{} is uint32, but has no last axis of two words", name));
  add(name, ANYATTN_I64, shape.first(shape.size() - 1), data);
}

anyattn_operands Problem::operands() const {
  anyattn_operands operands = operands_;
  broadcast_single_values(operands, options_.layout);
  return operands;
}

}  // namespace anyattn::python::xla
