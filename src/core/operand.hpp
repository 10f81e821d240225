// Back ends see the operands as layouts and buffers.
#pragma once

#include <anyattn/operands.hpp>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/dtype.hpp"

namespace anyattn::core {

using anyattn::Pass;
using detail::Access;
using detail::kOperands;
using detail::Operand;
using detail::OperandTraits;
using detail::traits_of;

template <class Value>
struct PerOperand {
  std::array<Value, kOperands.size()> values{};

  Value& operator[](Operand operand) { return values[static_cast<size_t>(operand)]; }
  const Value& operator[](Operand operand) const { return values[static_cast<size_t>(operand)]; }
};

struct Axes {
  int64_t batch = 1;
  int64_t head = 1;
  int64_t row = 1;
  int64_t column = 1;

  bool operator==(const Axes&) const = default;
};

using Axis = int64_t Axes::*;
inline constexpr std::array kAxes = {&Axes::batch, &Axes::head, &Axes::row, &Axes::column};

// This alignment lets a GPU kernel use its widest loads.
inline constexpr uint64_t kVectorBytes = 16;

// Every operand is put on the same four axes, whatever its rank and layout were. An axis that it lacks or broadcasts
// has extent 1 and stride 0, so a varlen tensor has a batch of 1, and lengths and offsets lie along `batch`.
struct TensorLayout {
  DType dtype = DType::none;
  bool vector_aligned = false;  // Its first element lies on a multiple of kVectorBytes.
  Axes extent;
  Axes stride{0, 0, 0, 0};

  explicit operator bool() const { return dtype != DType::none; }
  [[nodiscard]] int64_t element_count() const { return extent.batch * extent.head * extent.row * extent.column; }
};

// The layout is row-major, with stride 0 along an axis of one element.
inline TensorLayout dense_layout(DType dtype, const Axes& extent) {
  TensorLayout layout{.dtype = dtype, .vector_aligned = true, .extent = extent};
  int64_t stride = 1;
  for (const auto axis : {&Axes::column, &Axes::row, &Axes::head, &Axes::batch}) {
    if (extent.*axis > 1) layout.stride.*axis = stride;
    stride *= extent.*axis;
  }
  return layout;
}

struct Buffer {
  void* handle = nullptr;
  uint64_t byte_offset = 0;

  // Only a device whose handles are pointers may call this.
  template <class Element = std::byte>
  [[nodiscard]] Element* pointer() const {
    if (handle == nullptr) return nullptr;
    return reinterpret_cast<Element*>(static_cast<std::byte*>(handle) + static_cast<ptrdiff_t>(byte_offset));
  }

  [[nodiscard]] bool aligned_to(uint64_t bytes) const {
    return (reinterpret_cast<uintptr_t>(handle) + byte_offset) % bytes == 0;
  }
};

struct BoundTensor {
  TensorLayout layout;
  Buffer buffer;
};

// Absent operands have null handles, and so may empty ones.
using Buffers = PerOperand<Buffer>;

}  // namespace anyattn::core
