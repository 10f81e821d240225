#pragma once

#include <anyattn/anyattn.h>

#include <algorithm>
#include <anyattn/error.hpp>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace anyattn {

enum class DType : uint8_t {
  none = ANYATTN_NONE,
  f32 = ANYATTN_F32,
  f16 = ANYATTN_F16,
  bf16 = ANYATTN_BF16,
  i32 = ANYATTN_I32,
  i64 = ANYATTN_I64,
  boolean = ANYATTN_BOOL,
  e4m3 = ANYATTN_E4M3,
  u8 = ANYATTN_U8,
};

inline size_t size_of(DType dtype) { return anyattn_dtype_size(static_cast<int32_t>(dtype)); }
inline std::string name_of(DType dtype) { return anyattn_dtype_name(static_cast<int32_t>(dtype)); }

// Converts host values among f32, f16, bf16 and e4m3.
inline void convert(const void* from, DType from_dtype, void* to, DType to_dtype, size_t count) {
  check(anyattn_convert(from, static_cast<int32_t>(from_dtype), to, static_cast<int32_t>(to_dtype), count));
}

using Shape = std::vector<int64_t>;

// A View is device memory that someone else owns. A default View is an absent operand.
class View {
 public:
  View() = default;
  explicit View(const anyattn_tensor& tensor) : tensor_(tensor) {}

  // Describes row-major memory. The library writes through a view only where it is given as an output.
  View(const void* data, DType dtype, const Shape& shape) {
    check(anyattn_tensor_contiguous(const_cast<void*>(data), static_cast<int32_t>(dtype),
                                    static_cast<int32_t>(shape.size()), shape.data(), &tensor_));
  }

  // Strides count elements.
  View(const void* data, DType dtype, const Shape& shape, const Shape& strides, uint64_t byte_offset = 0)
      : View(data, dtype, shape) {
    if (strides.size() != shape.size()) {
      throw Error(ANYATTN_INVALID_ARGUMENT, "a view of " + std::to_string(shape.size()) + " axes was given " +
                                                std::to_string(strides.size()) + " strides");
    }
    std::ranges::copy(strides, tensor_.strides);
    tensor_.byte_offset = byte_offset;
  }

  explicit operator bool() const { return tensor_.dtype != ANYATTN_NONE; }
  [[nodiscard]] const anyattn_tensor& c() const { return tensor_; }
  [[nodiscard]] void* data() const { return tensor_.data; }
  [[nodiscard]] DType dtype() const { return static_cast<DType>(tensor_.dtype); }
  [[nodiscard]] int rank() const { return tensor_.rank; }
  [[nodiscard]] Shape shape() const { return {tensor_.shape, tensor_.shape + rank()}; }
  [[nodiscard]] Shape strides() const { return {tensor_.strides, tensor_.strides + rank()}; }

  [[nodiscard]] size_t element_count() const {
    size_t count = *this ? 1 : 0;
    for (int axis = 0; axis < rank(); ++axis) count *= static_cast<size_t>(tensor_.shape[axis]);
    return count;
  }

  [[nodiscard]] View transposed(int first, int second) const {
    require_axis(first);
    require_axis(second);
    View result = *this;
    std::swap(result.tensor_.shape[first], result.tensor_.shape[second]);
    std::swap(result.tensor_.strides[first], result.tensor_.strides[second]);
    return result;
  }

  // Keeps the indices [begin, end) of one axis.
  [[nodiscard]] View sliced(int axis, int64_t begin, int64_t end) const {
    require_axis(axis);
    if (begin < 0 || end < begin || end > tensor_.shape[axis]) {
      throw Error(ANYATTN_INVALID_ARGUMENT, "the slice [" + std::to_string(begin) + ", " + std::to_string(end) +
                                                ") does not fit an axis of " + std::to_string(tensor_.shape[axis]));
    }
    View result = *this;
    result.tensor_.shape[axis] = end - begin;
    result.tensor_.byte_offset += static_cast<uint64_t>(begin * tensor_.strides[axis]) * size_of(dtype());
    return result;
  }

 private:
  void require_axis(int axis) const {
    if (axis < 0 || axis >= rank()) {
      throw Error(ANYATTN_INVALID_ARGUMENT,
                  "axis " + std::to_string(axis) + " is not among the view's " + std::to_string(rank()));
    }
  }

  anyattn_tensor tensor_{};
};

}  // namespace anyattn
