#include "shader/dispatch.hpp"

#include <algorithm>
#include <limits>

#include "core/error.hpp"
#include "core/rounding.hpp"

namespace anyattn::shader {
namespace {

using core::Axes;
using core::Axis;
using core::kAxes;

static_assert(sizeof(Params) <= drivers::kUniformBytes);
static_assert(std::extent_v<decltype(Params::views)> == drivers::kStorageBindings);
static_assert(BIND_PARAMS == drivers::kStorageBindings);

// The kernels count items, and the bytes of a binding, in 32 bits.
constexpr double kMaxItems = 0x1p31;
constexpr uint64_t kMaxBindingBytes = uint64_t{1} << 32;

// A Box is a part of a job's grid.
struct Box {
  Axes first{0, 0, 0, 0};
  Axes count;

  [[nodiscard]] double items() const { return 1.0 * count.batch * count.head * count.row * count.column; }
};

struct Interval {
  int64_t first = 0;
  int64_t last = 0;
};

// Returns the indices along one axis of a tensor that a box touches.
Interval indices_touched(const Use& use, const Box& box, Axis axis) {
  const int64_t last = use.tensor.layout.extent.*axis - 1;
  const int64_t run = use.per_item.*axis;
  if (run == 0) return {0, last};
  const int64_t items_per_run = axis == &Axes::head ? use.items_per_head : 1;
  const int64_t last_item = box.first.*axis + box.count.*axis - 1;
  return {std::min(box.first.*axis / items_per_run * run, last),
          std::min((last_item / items_per_run + 1) * run - 1, last)};
}

// A Cutter adds one job's dispatches to a list.
struct Cutter {
  const Job& job;
  std::span<const core::Buffer> buffers;
  const Limits& limits;
  std::vector<Dispatch>& dispatches;
  size_t last_barrier;  // Dispatches after this one in the list may overlap it and each other.
  int64_t binding_bytes = std::min(limits.binding_bytes, kMaxBindingBytes) / core::kVectorBytes * core::kVectorBytes;

  // Halves the box until every binding fits.
  void cover(const Box& box) const {
    if (box.items() == 0) return;
    if (box.items() > kMaxItems) {
      halve(box, *std::ranges::max_element(kAxes, {}, [&](Axis axis) { return box.count.*axis; }));
      return;
    }
    Dispatch dispatch{.pipeline = job.pipeline, .params = job.params};
    for (size_t binding = 0; binding < job.uses.size(); ++binding) {
      const Use& use = job.uses[binding];
      const ByteRange& range = dispatch.ranges[binding] = range_of(use, box);
      if (range.end - range.begin > binding_bytes) {
        halve(box, axis_that_shrinks(use, box));
        return;
      }
      dispatch.params.views[binding] = view_of(use.tensor, range);
    }
    dispatch.params.first = index_of(box.first);
    dispatch.params.count = index_of(box.count);
    dispatch.params.minus_infinity = -std::numeric_limits<float>::infinity();
    add_in_runs(dispatch, static_cast<int64_t>(box.items()));
  }

  void halve(const Box& box, Axis axis) const {
    Box half = box;
    half.count.*axis = box.count.*axis / 2;
    cover(half);
    half.first.*axis += half.count.*axis;
    half.count.*axis = box.count.*axis - half.count.*axis;
    cover(half);
  }

  [[nodiscard]] Axis axis_that_shrinks(const Use& use, const Box& box) const {
    const auto reach = [&](Axis axis) -> int64_t {
      if (use.per_item.*axis == 0 || box.count.*axis == 1) return 0;
      const Interval indices = indices_touched(use, box, axis);
      return (indices.last - indices.first) * std::abs(use.tensor.layout.stride.*axis);
    };
    const Axis widest = *std::ranges::max_element(kAxes, {}, reach);
    if (reach(widest) > 0) return widest;
    const ByteRange range = range_of(use, box);
    throw core::Error(
        ANYATTN_UNSUPPORTED,
        fmt::format("the least part of {} that a kernel can work on spans {} bytes, but this device binds at most {}",
                    use.tensor.name, range.end - range.begin, binding_bytes));
  }

  [[nodiscard]] int64_t origin_of(const Tensor& tensor) const {
    return static_cast<int64_t>(buffers[tensor.buffer].byte_offset + tensor.byte_offset);
  }

  [[nodiscard]] ByteRange range_of(const Use& use, const Box& box) const {
    const core::TensorLayout& layout = use.tensor.layout;
    if (!layout || layout.element_count() == 0) return {};
    Interval elements;
    for (const Axis axis : kAxes) {
      const Interval indices = indices_touched(use, box, axis);
      elements.first += std::min(indices.first * layout.stride.*axis, indices.last * layout.stride.*axis);
      elements.last += std::max(indices.first * layout.stride.*axis, indices.last * layout.stride.*axis);
    }
    const int64_t size = size_of(layout.dtype);
    const int64_t origin = origin_of(use.tensor);
    return {.name = use.tensor.name,
            .handle = buffers[use.tensor.buffer].handle,
            .begin = (origin + elements.first * size) & -static_cast<int64_t>(drivers::kBindingAlignment),
            .end = origin + (elements.last + 1) * size};
  }

  [[nodiscard]] View view_of(const Tensor& tensor, const ByteRange& range) const {
    const core::TensorLayout& layout = tensor.layout;
    if (!layout) return {.format = kAbsent};
    return {.stride = index_of(layout.stride),
            .origin = static_cast<unsigned>((origin_of(tensor) - range.begin) / size_of(layout.dtype)),
            .format = format_of(layout.dtype),
            .columns = static_cast<unsigned>(layout.extent.column)};
  }

  // Adds the dispatch in runs of equal length, since a short last one would leave most of the device idle.
  void add_in_runs(Dispatch dispatch, int64_t items) const {
    const int64_t groups = divide_up(items, job.items_per_group);
    const double work_per_group = std::max(job.work_per_item, 1.0) * job.items_per_group;
    const double longest = std::clamp<double>(limits.work_per_submission / work_per_group, 1, drivers::kMaxGroups);
    const int64_t run = divide_up(groups, divide_up(groups, static_cast<int64_t>(longest)));
    for (int64_t first = 0; first < groups; first += run) {
      dispatch.params.first_item = first * job.items_per_group;
      dispatch.groups = std::min(run, groups - first);
      dispatch.work = dispatch.groups * work_per_group;
      dispatch.may_overlap = dispatches.size() > last_barrier;
      dispatches.push_back(dispatch);
    }
  }
};

}  // namespace

std::vector<Dispatch> dispatches_of(const Schedule& schedule, std::span<const core::Buffer> buffers,
                                    const Limits& limits) {
  std::vector<Dispatch> dispatches;
  size_t last_barrier = 0;  // Empty jobs leave no barrier for the next to rely on.
  for (const Job& job : schedule.jobs) {
    if (!job.may_overlap) last_barrier = dispatches.size();
    Cutter{job, buffers, limits, dispatches, last_barrier}.cover({.count = job.grid});
  }
  return dispatches;
}

}  // namespace anyattn::shader
