// These jobs move elements about: the planner's copies, merge and append.
#pragma once

#include <vector>

#include "core/append.hpp"
#include "core/merge.hpp"
#include "shader/job.hpp"

namespace anyattn::shader {

// Tells whether each row is a whole number of aligned runs of `unit` adjacent elements. `unit` is a power of 2.
bool is_aligned(const core::TensorLayout& layout, int unit);

// Sees each i64 as two columns of i32, and each run of narrower columns that fills a word as one. Those must be
// aligned.
Tensor in_words(Tensor tensor);

// The columns of `to` that `from` lacks get zeros.
Job copy_job(const Tensor& from, const Tensor& to);
Job fill_job(float value, const Tensor& to);

// This is a schedule with the buffers that it names. The workspace comes first, for the caller to fill in.
struct BoundSchedule {
  Schedule schedule;
  std::vector<core::Buffer> buffers{1};
};

BoundSchedule plan_merge(const core::Merge& merge);
BoundSchedule plan_append(const core::Append& append);

}  // namespace anyattn::shader
