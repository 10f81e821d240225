// These entry points describe and convert tensors without a device.
#include <algorithm>
#include <utility>

#include "api/boundary.hpp"
#include "core/dtype.hpp"
#include "core/tensor_check.hpp"

namespace core = anyattn::core;
using anyattn::api::guarded;
using anyattn::api::required;

size_t anyattn_dtype_size(int32_t dtype) { return core::size_of(core::dtype_from_c(dtype)); }

const char* anyattn_dtype_name(int32_t dtype) { return core::name_of(core::dtype_from_c(dtype)); }

anyattn_status anyattn_tensor_contiguous(void* data, int32_t dtype, int32_t rank, const int64_t* shape,
                                         anyattn_tensor* tensor) {
  return guarded([&] {
    anyattn_tensor result{.data = data, .byte_offset = 0, .dtype = dtype, .rank = rank, .shape = {}, .strides = {}};
    if (rank > 0) std::copy_n(&required(shape, "shape"), std::min(rank, ANYATTN_MAX_RANK), result.shape);
    core::require_well_formed({"the tensor", result});
    int64_t stride = 1;
    for (int axis = rank - 1; axis >= 0; --axis) {
      result.strides[axis] = stride;
      stride *= std::max<int64_t>(result.shape[axis], 1);
    }
    required(tensor, "tensor") = result;
  });
}

anyattn_status anyattn_convert(const void* from, int32_t from_dtype, void* to, int32_t to_dtype, size_t count) {
  return guarded([&] {
    const core::DType source = core::dtype_from_c(from_dtype);
    const core::DType target = core::dtype_from_c(to_dtype);
    const auto holds_numbers = [](core::DType dtype) { return core::is_float(dtype) || dtype == core::DType::e4m3; };
    if (!holds_numbers(source) || !holds_numbers(target)) {
      core::refuse("cannot convert {} to {}: both must be f32, f16, bf16 or e4m3", name_of(source), name_of(target));
    }
    if (count == 0) return;
    if (from == nullptr || to == nullptr) core::refuse("{} is null", from == nullptr ? "from" : "to");
    if (source == target) {
      std::memmove(to, from, count * size_of(source));
      return;
    }
    for (ptrdiff_t index = 0; std::cmp_less(index, count); ++index) {
      core::store_float(to, target, index, core::load_float(from, source, index));
    }
  });
}
