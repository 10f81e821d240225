// These checks apply to the caller's tensors, in any call.
#pragma once

#include <anyattn/anyattn.h>

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "core/operand.hpp"

namespace anyattn::core {

// An AxisOrder says which logical axis each of a tensor's own axes is.
struct AxisOrder {
  std::span<const Axis> axes;
  const char* names;
};

// Gives the order for q, k, v, out and their gradients, and refuses an unknown layout.
AxisOrder matrix_order(int32_t layout, bool is_varlen);
AxisOrder lse_order(bool is_varlen);

struct NamedTensor {
  std::string_view name;
  const anyattn_tensor& tensor;

  [[nodiscard]] bool present() const { return tensor.dtype != ANYATTN_NONE; }
  [[nodiscard]] DType dtype() const { return dtype_from_c(tensor.dtype); }
  [[nodiscard]] Buffer buffer() const { return {tensor.data, tensor.byte_offset}; }
  [[nodiscard]] std::span<const int64_t> shape() const { return {tensor.shape, static_cast<size_t>(tensor.rank)}; }
  [[nodiscard]] std::span<const int64_t> strides() const { return {tensor.strides, shape().size()}; }
};

std::string shape_text(std::span<const int64_t> shape);

// Refuses an unknown dtype, a bad rank or extent, and strides that overflow. The other checks rely on this one.
void require_well_formed(const NamedTensor& given);

void require_dtype(const NamedTensor& given, std::initializer_list<DType> allowed, std::string_view why = {});

// Refuses a tensor that is missing or has another rank.
TensorLayout logical_layout(const NamedTensor& given, const AxisOrder& order);

// This form also refuses other extents, saying that they come from `source`.
TensorLayout logical_layout(const NamedTensor& given, const AxisOrder& order, const Axes& extent,
                            std::string_view source);

// Refuses an output in which two indices could reach one element.
void require_distinct_elements(const NamedTensor& given);

// Refuses a null or misaligned address, unless the tensor is empty.
void require_address(const NamedTensor& given);

// Checks a tensor's form, extents (which come from `source`) and dtype, for a call that has no plan.
BoundTensor bound_tensor(const NamedTensor& given, const AxisOrder& order, const Axes& extent, std::string_view source,
                         std::initializer_list<DType> dtypes);

// A footprint is the addresses from a tensor's lowest byte to past its highest. An empty tensor has none.
struct Footprint {
  uint64_t begin = 0;
  uint64_t end = 0;

  [[nodiscard]] bool meets(const Footprint& other) const { return begin < other.end && other.begin < end; }
};

Footprint footprint_of(const NamedTensor& given);

// Refuses an output that shares a byte with another tensor.
void require_separate(const NamedTensor& output, const NamedTensor& other);

}  // namespace anyattn::core
