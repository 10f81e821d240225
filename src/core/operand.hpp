// The one list of operands, and how back ends see each of them.
#pragma once

#include <anyattn/anyattn.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "core/dtype.hpp"

namespace anyattn::core {

enum class Pass : uint8_t { forward = ANYATTN_FORWARD, backward = ANYATTN_BACKWARD };

enum class Operand : uint8_t {
  q,
  k,
  v,
  out,
  lse,
  d_out,
  d_lse,
  dq,
  dk,
  dv,
  dbias,
  dsinks,
  q_lengths,
  kv_lengths,
  q_offsets,
  cu_seqlens_q,
  cu_seqlens_k,
  mask,
  bias,
  alibi_slopes,
  sinks,
  seed,
  page_table,
};

enum class Access : uint8_t { unused, read, written };

struct OperandTraits {
  Operand operand;
  const char* name;
  anyattn_tensor anyattn_operands::* field;
  Access in_forward;
  Access in_backward;

  [[nodiscard]] constexpr Access access(Pass pass) const { return pass == Pass::forward ? in_forward : in_backward; }
};

#define ANYATTN_OPERAND(name, forward, backward) \
  OperandTraits { Operand::name, #name, &anyattn_operands::name, Access::forward, Access::backward }
inline constexpr std::array kOperands = {
    ANYATTN_OPERAND(q, read, read),
    ANYATTN_OPERAND(k, read, read),
    ANYATTN_OPERAND(v, read, read),
    ANYATTN_OPERAND(out, written, read),
    ANYATTN_OPERAND(lse, written, read),
    ANYATTN_OPERAND(d_out, unused, read),
    ANYATTN_OPERAND(d_lse, unused, read),
    ANYATTN_OPERAND(dq, unused, written),
    ANYATTN_OPERAND(dk, unused, written),
    ANYATTN_OPERAND(dv, unused, written),
    ANYATTN_OPERAND(dbias, unused, written),
    ANYATTN_OPERAND(dsinks, unused, written),
    ANYATTN_OPERAND(q_lengths, read, read),
    ANYATTN_OPERAND(kv_lengths, read, read),
    ANYATTN_OPERAND(q_offsets, read, read),
    ANYATTN_OPERAND(cu_seqlens_q, read, read),
    ANYATTN_OPERAND(cu_seqlens_k, read, read),
    ANYATTN_OPERAND(mask, read, read),
    ANYATTN_OPERAND(bias, read, read),
    ANYATTN_OPERAND(alibi_slopes, read, read),
    ANYATTN_OPERAND(sinks, read, read),
    ANYATTN_OPERAND(seed, read, read),
    ANYATTN_OPERAND(page_table, read, read),  // backward refuses it, since ignoring it would misread k and v
};
#undef ANYATTN_OPERAND

template <class Value>
struct PerOperand {
  std::array<Value, kOperands.size()> values{};

  Value& operator[](Operand operand) { return values[static_cast<size_t>(operand)]; }
  const Value& operator[](Operand operand) const { return values[static_cast<size_t>(operand)]; }
};

constexpr const OperandTraits& traits_of(Operand operand) { return kOperands[static_cast<size_t>(operand)]; }

struct Axes {
  int64_t batch = 1;
  int64_t head = 1;
  int64_t row = 1;
  int64_t column = 1;

  bool operator==(const Axes&) const = default;
};

// The alignment that lets a GPU kernel use its widest loads.
inline constexpr uint64_t kVectorBytes = 16;

// An operand on the logical axes, whatever its rank and layout were. An axis that it lacks or broadcasts has extent 1
// and stride 0, so a packed tensor has one batch entry, and lengths and offsets lie along `batch`.
struct TensorLayout {
  DType dtype = DType::none;
  bool vector_aligned = false;  // its first element lies on a multiple of kVectorBytes
  Axes extent;
  Axes stride{0, 0, 0, 0};

  explicit operator bool() const { return dtype != DType::none; }
  [[nodiscard]] int64_t element_count() const { return extent.batch * extent.head * extent.row * extent.column; }
};

// Row-major, with stride 0 along an axis of one element.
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

  // For devices whose handles are pointers.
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
