#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/operand.hpp"

namespace anyattn::cpu {

// Holds a call's operands as row-major tensors.
class DenseOperands {
 public:
  template <class Element>
  void set(core::Operand operand, int32_t dtype, const std::vector<int64_t>& shape,
           const std::vector<Element>& values) {
    const auto bytes = std::as_bytes(std::span(values));
    memory_[operand].assign(bytes.begin(), bytes.end());
    buffers_[operand] = {memory_[operand].data()};
    anyattn_tensor& tensor = operands_.*core::traits_of(operand).field;
    tensor = {memory_[operand].data(), 0, dtype, static_cast<int32_t>(shape.size()), {}, {}};
    int64_t stride = 1;
    for (int axis = tensor.rank - 1; axis >= 0; stride *= shape[axis--]) {
      tensor.shape[axis] = shape[axis];
      tensor.strides[axis] = stride;
    }
  }

  void fill(core::Operand operand, const std::vector<int64_t>& shape, float value) {
    int64_t count = 1;
    for (const int64_t extent : shape) count *= extent;
    set(operand, ANYATTN_F32, shape, std::vector<float>(count, value));
  }

  [[nodiscard]] std::vector<float> floats(core::Operand operand) const {
    const auto* const first = reinterpret_cast<const float*>(memory_[operand].data());
    const std::span values(first, memory_[operand].size() / sizeof(float));
    return {values.begin(), values.end()};
  }

  [[nodiscard]] const anyattn_operands& operands() const { return operands_; }
  [[nodiscard]] const core::Buffers& buffers() const { return buffers_; }

 private:
  anyattn_operands operands_{};
  core::Buffers buffers_;
  core::PerOperand<std::vector<std::byte>> memory_;
};

}  // namespace anyattn::cpu
