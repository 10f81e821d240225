#include "shader/staging.hpp"

#include "core/rounding.hpp"
#include "shader/copies.hpp"

namespace anyattn::shader {
namespace {

using core::Axes;
using core::Operand;

constexpr uint64_t kWordBytes = 4;

// The bytes that a binding needs for one head.
uint64_t reach_of(const core::TensorLayout& layout) {
  const int64_t elements = (layout.extent.row - 1) * std::abs(layout.stride.row) +
                           (layout.extent.column - 1) * std::abs(layout.stride.column) + 1;
  return elements * size_of(layout.dtype) + drivers::kBindingAlignment;
}

void add_copy(std::vector<Job>& jobs, const Tensor& from, const Tensor& to) {
  jobs.push_back(copy_job(from, to));
  jobs.back().may_overlap = jobs.size() > 1;
}

}  // namespace

Staging::Staging(const core::Problem& problem, uint64_t binding_bytes)
    : problem_(problem), binding_bytes_(binding_bytes) {
  offsets_ = {
      .q_lengths = gather(Operand::q_lengths),
      .kv_lengths = gather(Operand::kv_lengths),
      .q_offsets = gather(Operand::q_offsets),
      .cu_seqlens_q = gather(Operand::cu_seqlens_q),
      .cu_seqlens_k = gather(Operand::cu_seqlens_k),
      .slopes = gather(Operand::alibi_slopes),
      .slopes_per_entry = static_cast<unsigned>(problem[Operand::alibi_slopes].extent.batch > 1 ? problem.heads : 0),
      .sinks = gather(Operand::sinks),
      .seed = gather(Operand::seed),
      .pages = gather(Operand::page_table),
      .pages_per_entry = static_cast<unsigned>(problem[Operand::page_table].extent.row),
      .row_terms = static_cast<unsigned>(bytes_ / kWordBytes)};
  if (problem.pass == core::Pass::backward) bytes_ += 2 * kWordBytes * problem[Operand::lse].element_count();
  const auto words = static_cast<int64_t>(bytes_ / kWordBytes);
  table_ = {"the table of row terms and lengths", core::dense_layout(core::DType::i32, {.column = words}),
            kWorkspaceBuffer};
}

Tensor Staging::as_given(Operand operand) const {
  return {core::traits_of(operand).name, problem_[operand], static_cast<size_t>(operand)};
}

bool Staging::is_scattered(const core::TensorLayout& layout) const {
  return layout.element_count() > 0 && reach_of(layout) > binding_bytes_ &&
         reach_of(core::dense_layout(layout.dtype, layout.extent)) <= binding_bytes_;
}

Tensor Staging::within_reach(Operand operand) {
  const core::TensorLayout& layout = problem_[operand];
  return is_scattered(layout) ? copy_of(operand, core::dense_layout(layout.dtype, layout.extent)) : as_given(operand);
}

Tensor Staging::aligned(Operand operand, int unit, core::DType dtype) {
  const core::TensorLayout& layout = problem_[operand];
  if (layout.dtype == dtype && is_aligned(layout, unit)) return within_reach(operand);
  Axes extent = layout.extent;
  extent.column = round_up(extent.column, unit);
  return copy_of(operand, core::dense_layout(dtype, extent));
}

Tensor Staging::copy_of(Operand operand, const core::TensorLayout& layout) {
  const Tensor given = as_given(operand);
  const Tensor copy = take(given.name, layout);
  if (core::traits_of(operand).access(problem_.pass) == core::Access::read) {
    add_copy(before_, given, copy);
  } else {
    add_copy(after_, copy, given);
  }
  return copy;
}

Schedule Staging::around(const std::vector<Job>& jobs) const {
  Schedule schedule{before_, bytes_};
  schedule.jobs.insert(schedule.jobs.end(), jobs.begin(), jobs.end());
  schedule.jobs.insert(schedule.jobs.end(), after_.begin(), after_.end());
  return schedule;
}

Tensor Staging::take(const char* name, const core::TensorLayout& layout) {
  const Tensor taken{name, layout, kWorkspaceBuffer, round_up(bytes_, core::kVectorBytes)};
  bytes_ = taken.byte_offset + round_up(size_of(layout.dtype) * layout.element_count(), core::kVectorBytes);
  return taken;
}

unsigned Staging::gather(Operand operand) {
  if (!problem_[operand]) return kAbsent;
  const Tensor given = in_words(as_given(operand));
  const Tensor copy = take(given.name, core::dense_layout(given.layout.dtype, given.layout.extent));
  add_copy(before_, given, copy);
  return copy.byte_offset / kWordBytes;
}

}  // namespace anyattn::shader
