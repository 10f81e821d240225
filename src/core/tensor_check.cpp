#include "core/tensor_check.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>
#include <vector>

#include "core/error.hpp"

namespace anyattn::core {
namespace {

// Element counts and spans stay below this, so that byte sizes and their sums fit in 64 bits.
constexpr double kElementLimit = 0x1p56;

bool is_empty(const NamedTensor& given) { return std::ranges::count(given.shape(), 0) > 0; }

}  // namespace

AxisOrder matrix_order(int32_t layout, bool is_varlen) {
  static constexpr std::array kBshd = {&Axes::batch, &Axes::row, &Axes::head, &Axes::column};
  if (layout != ANYATTN_BHSD && layout != ANYATTN_BSHD) refuse("layout is {}, which is not bhsd or bshd", layout);
  if (is_varlen) return {std::span(kBshd).subspan(1), "total length, heads, head dim"};
  if (layout == ANYATTN_BSHD) return {kBshd, "batch, length, heads, head dim"};
  return {kAxes, "batch, heads, length, head dim"};
}

AxisOrder lse_order(bool is_varlen) {
  if (is_varlen) return {std::span(kAxes).subspan(1, 2), "heads, total length"};
  return {std::span(kAxes).first(3), "batch, heads, length"};
}

std::string shape_text(std::span<const int64_t> shape) { return fmt::format("({})", fmt::join(shape, ", ")); }

void require_well_formed(const NamedTensor& given) {
  const anyattn_tensor& tensor = given.tensor;
  if (given.dtype() == DType::none) {
    refuse("{} has dtype {}, which is not that of any element", given.name, tensor.dtype);
  }
  if (tensor.rank < 0 || tensor.rank > ANYATTN_MAX_RANK) {
    refuse("{} has {} axes, but a tensor has 0 to {}", given.name, tensor.rank, ANYATTN_MAX_RANK);
  }
  double count = 1;
  double span = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] < 0)
      refuse("{} has shape {}, with a negative extent", given.name, shape_text(given.shape()));
    const auto extent = static_cast<double>(std::max<int64_t>(tensor.shape[axis], 1));
    count *= extent;
    span += (extent - 1) * std::abs(static_cast<double>(tensor.strides[axis]));
  }
  if (count >= kElementLimit || span >= kElementLimit) {
    refuse("{} has shape {} and strides {}, which reach past 2^56 elements", given.name, shape_text(given.shape()),
           shape_text(given.strides()));
  }
}

void require_dtype(const NamedTensor& given, std::initializer_list<DType> allowed, std::string_view why) {
  if (std::ranges::count(allowed, given.dtype()) > 0) return;
  std::vector<std::string> names;
  for (const DType each : allowed) {
    if (std::ranges::count(names, name_of(each)) == 0) names.emplace_back(name_of(each));
  }
  refuse("{} is {}, but must be {}{}", given.name, name_of(given.dtype()), listed(names, " or "), why);
}

TensorLayout logical_layout(const NamedTensor& given, const AxisOrder& order) {
  if (!given.present()) refuse("{} is missing", given.name);
  if (given.shape().size() != order.axes.size()) {
    refuse("{} has shape {}, but needs {}{}{}", given.name, shape_text(given.shape()), order.axes.size(),
           order.axes.size() == 1 ? " axis: " : " axes: ", order.names);
  }
  TensorLayout layout{.dtype = given.dtype(), .vector_aligned = given.buffer().aligned_to(kVectorBytes), .extent = {}};
  for (size_t axis = 0; axis < order.axes.size(); ++axis) {
    layout.extent.*order.axes[axis] = given.tensor.shape[axis];
    layout.stride.*order.axes[axis] = given.tensor.shape[axis] > 1 ? given.tensor.strides[axis] : 0;
  }
  return layout;
}

TensorLayout logical_layout(const NamedTensor& given, const AxisOrder& order, const Axes& extent,
                            std::string_view source) {
  const TensorLayout layout = logical_layout(given, order);
  if (std::ranges::any_of(order.axes, [&](Axis axis) { return layout.extent.*axis != extent.*axis; })) {
    std::vector<int64_t> expected;
    for (const Axis axis : order.axes) expected.push_back(extent.*axis);
    refuse("{} has shape {}, but must be {} to match {}", given.name, shape_text(given.shape()), shape_text(expected),
           source);
  }
  return layout;
}

void require_distinct_elements(const NamedTensor& given) {
  if (is_empty(given)) return;
  std::array<std::pair<int64_t, int64_t>, ANYATTN_MAX_RANK> by_stride{};
  for (int axis = 0; axis < given.tensor.rank; ++axis) {
    const int64_t extent = given.tensor.shape[axis];
    if (extent > 1) by_stride[axis] = {std::abs(given.tensor.strides[axis]), extent};
  }
  std::ranges::sort(by_stride);
  int64_t reach = 0;
  for (const auto& [stride, extent] : by_stride) {
    if (extent == 0) continue;
    if (stride <= reach) {
      refuse("{} has shape {} and strides {}, but an output's elements must not overlap", given.name,
             shape_text(given.shape()), shape_text(given.strides()));
    }
    reach += stride * (extent - 1);
  }
}

void require_address(const NamedTensor& given) {
  if (is_empty(given)) return;
  if (given.tensor.data == nullptr) refuse("{} has shape {} but null data", given.name, shape_text(given.shape()));
  const DType dtype = given.dtype();
  if (!given.buffer().aligned_to(size_of(dtype))) {
    refuse("{} is {}, but its address is not a multiple of {} bytes", given.name, name_of(dtype), size_of(dtype));
  }
}

BoundTensor bound_tensor(const NamedTensor& given, const AxisOrder& order, const Axes& extent, std::string_view source,
                         std::initializer_list<DType> dtypes) {
  if (given.present()) require_well_formed(given);
  const TensorLayout layout = logical_layout(given, order, extent, source);
  require_dtype(given, dtypes);
  return {layout, given.buffer()};
}

}  // namespace anyattn::core
