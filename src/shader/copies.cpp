#include "shader/copies.hpp"

#include <bit>

#include "core/rounding.hpp"
#include "shader/programs.hpp"

namespace anyattn::shader {
namespace {

using core::Axes;

Job elementwise_job(const Program& program, const Axes& grid) {
  return {.pipeline = {&program},
          .grid = grid,
          .items_per_group = static_cast<int>(program.threads),
          .work_per_item = kWorkPerElement};
}

Tensor bind(BoundSchedule& bound, const char* name, const core::BoundTensor& tensor) {
  bound.buffers.push_back(tensor.buffer);
  return {name, tensor.layout, bound.buffers.size() - 1};
}

// Returns a job that converts between floats, or copies.
Job append_job(Tensor fresh, Tensor cache) {
  const int per_word = kWordBytes / size_of(cache.layout.dtype);
  if (fresh.layout.dtype == cache.layout.dtype && is_aligned(fresh.layout, per_word) &&
      is_aligned(cache.layout, per_word)) {
    fresh = in_words(fresh);
    cache = in_words(cache);
  }
  Job job = elementwise_job(programs::kAppend, fresh.layout.extent);
  job.uses[BIND_SOURCE] = {fresh, kEachElement};
  job.uses[BIND_RESULT] = {cache, {0, 1, 0, 1}};
  return job;
}

Job quantise_job(const core::AppendPart& part, const Tensor& fresh, const Tensor& cache, const Tensor& scales) {
  const core::FormatTraits& format = core::traits_of(part.format);
  const int run = format.has_blocks() ? format.block_elements : kVec4;
  Axes grid = fresh.layout.extent;
  grid.column = divide_up(grid.column, run);
  Job job = elementwise_job(programs::kQuantise, grid);
  job.pipeline.constants[kKeyFormat] = format_of(part.format);
  job.params.scale_bits = std::bit_cast<unsigned>(part.scale);
  job.work_per_item *= run;
  job.uses[BIND_SOURCE] = {fresh, {1, 1, 1, run}};
  job.uses[BIND_SCALES] = {scales, kEachHead};
  job.uses[BIND_RESULT] = {cache, {0, 1, 0, format.bytes_of(run)}};
  return job;
}

}  // namespace

bool is_aligned(const core::TensorLayout& layout, int unit) {
  const Axes& stride = layout.stride;
  return layout.vector_aligned && stride.column == 1 &&
         (layout.extent.column | stride.row | stride.head | stride.batch) % unit == 0;
}

Tensor in_words(Tensor tensor) {
  core::TensorLayout& layout = tensor.layout;
  const Axes stride = layout.stride;
  if (layout.dtype == core::DType::i64) {
    layout.extent.column = 2;
    layout.stride = {2 * stride.batch, 2 * stride.head, 2 * stride.row, 1};
  } else if (size_of(layout.dtype) < kWordBytes) {
    const int per_word = kWordBytes / size_of(layout.dtype);
    layout.extent.column /= per_word;
    layout.stride = {stride.batch / per_word, stride.head / per_word, stride.row / per_word, 1};
  }
  layout.dtype = core::DType::i32;
  return tensor;
}

Job copy_job(const Tensor& from, const Tensor& to) {
  Job job = elementwise_job(programs::kCopy, to.layout.extent);
  job.uses[BIND_SOURCE] = {from, kEachElement};
  job.uses[BIND_RESULT] = {to, kEachElement};
  return job;
}

Job fill_job(float value, const Tensor& to) {
  Job job = copy_job({}, to);
  job.params.fill = value;
  return job;
}

BoundSchedule plan_merge(const core::Merge& merge) {
  BoundSchedule bound;
  Axes extent = merge.whole.out.layout.extent;
  const int64_t columns = extent.column;
  extent.column += 2;  // merge.slang keeps the running max and the running sum after each row.
  Tensor state{"the merge's workspace", core::dense_layout(core::DType::f32, extent)};
  bound.schedule.workspace_bytes = state.layout.element_count() * sizeof(float);

  std::vector<Job>& jobs = bound.schedule.jobs;
  for (const core::MergePart& part : merge.parts) {
    Job& job = jobs.emplace_back(elementwise_job(programs::kMerge, {extent.batch, extent.head, extent.row}));
    job.work_per_item *= static_cast<double>(extent.column);
    job.uses[BIND_SOURCE] = {bind(bound, "one of outs", part.out), kEachRow};
    job.uses[BIND_SOURCE_LSE] = {bind(bound, "one of lses", part.lse), kEachRow};
    job.uses[BIND_RESULT] = {state, kEachRow};
  }
  jobs.front().params.is_first_part = 1;
  jobs.back().params.is_last_part = 1;

  jobs.push_back(copy_job(state, bind(bound, "out", merge.whole.out)));
  state.byte_offset = columns * sizeof(float);
  if (merge.whole.lse.layout) jobs.push_back(copy_job(state, bind(bound, "lse", merge.whole.lse)));
  return bound;
}

BoundSchedule plan_append(const core::Append& append) {
  BoundSchedule bound;
  const Tensor slots = in_words(bind(bound, "slots", append.slots));
  for (const core::AppendPart& part : append.parts) {
    const bool is_keys = &part == append.parts.data();
    const Tensor fresh = bind(bound, is_keys ? "k" : "v", part.fresh);
    const Tensor cache = bind(bound, is_keys ? "k_cache" : "v_cache", part.cache);
    const Tensor scales = bind(bound, is_keys ? "k_scales" : "v_scales", part.scales);
    const bool quantises = core::traits_of(part.format).is_quantised() && fresh.layout.dtype != cache.layout.dtype;
    Job& job = bound.schedule.jobs.emplace_back(quantises ? quantise_job(part, fresh, cache, scales)
                                                          : append_job(fresh, cache));
    job.params.page_size = append.page_size;
    job.params.page_count = append.slot_count / append.page_size;
    job.uses[BIND_SLOTS] = {slots, kEachRow};
    job.may_overlap = !is_keys;
  }
  return bound;
}

}  // namespace anyattn::shader
