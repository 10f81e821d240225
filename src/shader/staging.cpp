#include "shader/staging.hpp"

#include <algorithm>
#include <utility>

#include "core/rounding.hpp"
#include "shader/copies.hpp"
#include "shader/lowering.hpp"
#include "shader/programs.hpp"

namespace anyattn::shader {
namespace {

using core::Axes;
using core::Operand;

#define ANYATTN_ROW(number, operand, member) std::pair{number, Operand::operand},
constexpr std::array kSequenceOperands = {ANYATTN_SEQUENCE_OPERANDS(ANYATTN_ROW)};
#undef ANYATTN_ROW
static_assert(kSequenceOperands.size() <= BIND_CU_SEQLENS_Q, "the check of pages has no binding left");

// Returns the bytes that a binding needs for one head.
uint64_t reach_of(const core::TensorLayout& layout) {
  const int64_t elements = (layout.extent.row - 1) * std::abs(layout.stride.row) +
                           (layout.extent.column - 1) * std::abs(layout.stride.column) + 1;
  return elements * size_of(layout.dtype) + drivers::kBindingAlignment;
}

// The jobs before the kernels need nothing from each other, and nor do those after them.
void add_beside(std::vector<Job>& jobs, const Job& job) {
  jobs.push_back(job);
  jobs.back().may_overlap = jobs.size() > 1;
}

Attention attention_params(const core::Problem& problem, const Table& table, Mixing mixing) {
  return {.table = table,
          .batch = problem.batch,
          .heads = problem.heads,
          .group_size = problem.group_size(),
          .q_len = problem.q_len,
          .kv_len = problem.kv_len,
          .window_left = problem.window_left,
          .window_right = problem.window_right,
          .q_offset = problem.q_offset.value_or(0),
          .has_q_offset = problem.q_offset || problem[Operand::q_offsets] ? 1U : 0U,
          .scale = problem.scale,
          .score_factor = problem.has(core::Feature::softcap) ? problem.softcap_factor : problem.scale,
          .softcap = problem.softcap,
          .dropout_threshold = problem.dropout_threshold,
          .dropout_scale = problem.dropout_scale,
          .seed_low = static_cast<unsigned>(problem.seed),
          .seed_high = static_cast<unsigned>(problem.seed >> 32),
          .v_scale = problem.v_scale,
          .listed_keys = static_cast<int>(problem[Operand::key_indices].extent.column),
          .short_rows = mixing.short_rows,
          .long_tile_rows = mixing.long_tile_rows};
}

}  // namespace

Staging::Staging(const core::Problem& problem, uint64_t binding_bytes, Mixing mixing, Lowering lowering)
    : problem_(problem), binding_bytes_(binding_bytes), mixing_(mixing) {
  lay_out_table(lowering);
  if (problem[Operand::cu_seqlens_q]) check_offsets();
  if (problem[Operand::page_table]) check_pages();
}

// The two checks copy the operands that they read, so that they cost no dispatch beyond those of the copies.
void Staging::lay_out_table(Lowering lowering) {
  const bool checks_blocks = lowering != Lowering::none && problem_[Operand::block_mask];
  const bool is_paged = problem_.has(core::Feature::paged);
  const int64_t columns = problem_[Operand::page_table].extent.row;
  const int64_t page_groups =
      std::clamp<int64_t>(divide_up(columns, kPagesAtOnce * programs::kPages.threads), 1, kMostPageGroups);
  const Axes& rows = problem_[Operand::lse].extent;
  const int64_t row_count = problem_.pass == core::Pass::backward ? problem_[Operand::lse].element_count() : 0;
  offsets_ = {.sequence_operands = kAbsent,
              .cu_seqlens_q = reserve(Operand::cu_seqlens_q),
              .cu_seqlens_k = reserve(Operand::cu_seqlens_k),
              .slopes = gather(Operand::alibi_slopes),
              .slopes_batch_stride =
                  static_cast<unsigned>(problem_[Operand::alibi_slopes].extent.batch > 1 ? problem_.heads : 0),
              .sinks = gather(Operand::sinks),
              .seed = gather(Operand::seed),
              .pages = reserve(Operand::page_table),
              .pages_batch_stride = static_cast<unsigned>(columns),
              .bad_offsets = problem_[Operand::cu_seqlens_q] ? take_words(1) : kAbsent,
              .bad_pages = is_paged ? take_words(problem_.batch * page_groups) : kAbsent,
              .page_groups = static_cast<unsigned>(page_groups),
              .row_statistics = take_words(2 * row_count),
              .row_factors = kAbsent,
              .bad_lists = problem_[Operand::key_indices] ? cleared_words(problem_.batch) : kAbsent,
              .q_scales = gather_scales(Operand::q_scales),
              .k_scales = gather_scales(Operand::k_scales),
              .v_scales = gather_scales(Operand::v_scales),
              .first_tiles = mixing_.short_rows != 0 ? take_words(problem_.batch + 1) : kAbsent,
              .bad_blocks = checks_blocks ? cleared_words(problem_.batch) : kAbsent,
              .block_patterns = gather(Operand::block_patterns),
              .relative_bias = gather(Operand::relative_bias)};
  lay_out_masks(lowering);
  for (const auto& [number, operand] : kSequenceOperands) {
    if (!problem_[operand]) continue;
    if (offsets_.given_operands == 0)
      offsets_.sequence_operands = take_words(problem_.batch * std::ssize(kSequenceOperands));
    offsets_.given_operands |= 1U << number;
    if (!is_paged) copy_to_table(as_given(operand), offsets_.sequence_operands + int64_t{number} * problem_.batch);
  }
  if (problem_.may_have_coarse_lse()) {
    row_factors_ = take("the table of row factors", core::dense_layout(core::DType::f32, rows));
    offsets_.row_factors = row_factors_.byte_offset / kWordBytes;
  }
  const auto words = static_cast<int64_t>(bytes_ / kWordBytes);
  table_ = {"the table of row statistics, lengths and masks", core::dense_layout(core::DType::i32, {.column = words}),
            kWorkspaceBuffer};
}

void Staging::lay_out_masks(Lowering lowering) {
  constexpr View kNone{.format = kAbsent};
  masks_ = {.ranges = gather_unexpanded(Operand::key_ranges),
            .blocks = gather_unexpanded(Operand::block_mask),
            .dense_tiles = kNone,
            .by_rows = kNone,
            .by_keys = kNone,
            .pattern_count = problem_.pattern_count};
  masks_.ranges.columns = 2 * problem_.range_count;
  if (lowering == Lowering::none) return;
  const TileMaskShape shape(problem_);
  masks_.row_tiles = static_cast<int>(shape.tiles.row);
  masks_.log2_tile_rows = shape.log2_rows;
  masks_.log2_tile_keys = shape.log2_keys;
  masks_.by_rows = take_view(shape.words_by_rows());
  if (problem_.pass == core::Pass::backward) masks_.by_keys = take_view(shape.words_by_keys());
  if (problem_[Operand::mask] || problem_[Operand::bias]) masks_.dense_tiles = take_view(shape.dense_tiles);
  if (lowering != Lowering::ordered) return;
  row_order_ = take_view(shape.order(problem_.q_len));
  if (problem_.pass == core::Pass::backward) key_order_ = take_view(shape.order(problem_.kv_len));
}

void Staging::check_offsets() {
  Job job = job_with_table(programs::kOffsets, {});
  job.uses[BIND_CU_SEQLENS_Q] = {as_given(Operand::cu_seqlens_q)};
  job.uses[BIND_CU_SEQLENS_K] = {as_given(Operand::cu_seqlens_k)};
  job.work_per_item = kWorkPerElement * problem_.batch;
  add_beside(before_, job);
}

void Staging::check_pages() {
  Job job = job_with_table(programs::kPages, {.batch = problem_.batch, .row = offsets_.page_groups});
  job.uses[BIND_PAGE_TABLE] = {as_given(Operand::page_table), {1, 0, 0, 0}};
  for (const auto& [number, operand] : kSequenceOperands) job.uses[number] = {as_given(operand)};
  job.uses[BIND_CU_SEQLENS_Q] = {as_given(Operand::cu_seqlens_q)};
  job.work_per_item = kWorkPerElement * offsets_.pages_batch_stride / offsets_.page_groups;
  add_beside(before_, job);
}

Job Staging::job_with_table(const Program& program, const Axes& grid) const {
  Job job{.pipeline = {&program}, .grid = grid};
  job.params.attention = attention_params(problem_, offsets_, mixing_);
  job.params.page_size = problem_.page_size;
  job.params.page_count = problem_.page_count;
  job.params.relative_radius = problem_.relative_radius;
  job.params.masks = masks_;
  job.uses[BIND_TABLE] = {table_};
  return job;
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
    add_beside(before_, copy_job(given, copy));
  } else {
    add_beside(after_, copy_job(copy, given));
  }
  return copy;
}

Schedule Staging::around(const std::vector<Job>& jobs, const Program& program) const {
  Schedule schedule{before_, bytes_, program.block_m, program.block_n};
  schedule.jobs.insert(schedule.jobs.end(), jobs.begin(), jobs.end());
  schedule.jobs.insert(schedule.jobs.end(), after_.begin(), after_.end());
  return schedule;
}

Tensor Staging::take(std::string_view name, const core::TensorLayout& layout) {
  const Tensor taken{name, layout, kWorkspaceBuffer, round_up(bytes_, core::kVectorBytes)};
  bytes_ = taken.byte_offset + round_up(size_of(layout.dtype) * layout.element_count(), core::kVectorBytes);
  return taken;
}

unsigned Staging::take_words(int64_t count) {
  return take("", core::dense_layout(core::DType::i32, {.column = count})).byte_offset / kWordBytes;
}

unsigned Staging::reserve(Operand operand) {
  return problem_[operand] ? take_words(in_words(as_given(operand)).layout.element_count()) : kAbsent;
}

unsigned Staging::gather(Operand operand) {
  const unsigned offset = reserve(operand);
  if (problem_[operand]) copy_to_table(as_given(operand), offset);
  return offset;
}

// Scales that lack a batch axis are repeated for each sequence.
unsigned Staging::gather_scales(Operand operand) {
  if (!problem_[operand]) return kAbsent;
  Tensor scales = as_given(operand);
  scales.layout.extent.batch = problem_.batch;
  const unsigned offset = take_words(scales.layout.element_count());
  copy_to_table(scales, offset);
  return offset;
}

// An axis with a stride of 0 is copied only once.
View Staging::gather_unexpanded(Operand operand) {
  if (!problem_[operand]) return {.format = kAbsent};
  Tensor given = as_given(operand);
  for (const core::Axis axis : core::kAxes) {
    if (given.layout.stride.*axis == 0) given.layout.extent.*axis = std::min<int64_t>(given.layout.extent.*axis, 1);
  }
  const View view = take_view(given.layout.extent);
  copy_to_table(given, view.origin);
  return view;
}

View Staging::take_view(const Axes& extent) {
  const core::TensorLayout layout = core::dense_layout(core::DType::i32, extent);
  return {.stride = index_of(layout.stride),
          .origin = take_words(layout.element_count()),
          .format = kF32,
          .columns = static_cast<unsigned>(extent.column)};
}

unsigned Staging::cleared_words(int64_t count) {
  const Tensor words = take("the table", core::dense_layout(core::DType::i32, {.column = count}));
  add_beside(before_, fill_job(0, words));
  return words.byte_offset / kWordBytes;
}

void Staging::copy_to_table(const Tensor& operand, uint64_t word_offset) {
  const Tensor given = in_words(operand);
  const core::TensorLayout dense = core::dense_layout(given.layout.dtype, given.layout.extent);
  add_beside(before_, copy_job(given, {given.name, dense, kWorkspaceBuffer, word_offset * kWordBytes}));
}

}  // namespace anyattn::shader
