#include "shader/split_kv.hpp"

#include <algorithm>
#include <bit>
#include <ranges>

#include "core/rounding.hpp"
#include "shader/programs.hpp"

namespace anyattn::shader {
namespace {

using core::Axes;
using core::Operand;

constexpr int64_t kTilesToStart = 2;  // A group's prologue and epilogue cost as much as this many tiles.
// Splits that a short sequence leaves unused still cost workspace and a launch.
constexpr int64_t kMostWaves = 8;
constexpr int kPartialsPerLane = 4;

const Program& program_for(int64_t packed_rows, bool is_quantised) {
  if (packed_rows <= programs::kDecode.block_m) return is_quantised ? programs::kQuantisedDecode : programs::kDecode;
  return is_quantised ? programs::kQuantisedTallDecode : programs::kTallDecode;
}

int64_t resident_groups(const Program& program, const drivers::Capabilities& device) {
  const int64_t per_unit =
      program.block_m == programs::kTallDecode.block_m ? 2 : 3;  // 64 Ki registers allow this many.
  return per_unit * compute_units_of(device);
}

// A last wave of groups that is partly empty takes nearly as long as a full one.
int64_t fastest_splits(int64_t row_tiles, int64_t key_tiles, int64_t resident, int64_t least, int64_t most) {
  return std::ranges::min(std::views::iota(std::min(least, most), most + 1), {}, [&](int64_t splits) {
    return divide_up(row_tiles * splits, resident) * (divide_up(key_tiles, splits) + kTilesToStart);
  });
}

// Returns the logarithm of the clamped count, rounded up.
int log2_within(int64_t count, int least, int most) {
  return std::bit_width(static_cast<uint64_t>(std::clamp<int64_t>(count, least, most) - 1));
}

Job check_of_lists(Planner& planner, const Tensor& lists, const Axes& each_query) {
  Axes grid = planner.tile_grid(Tiled::rows, 1);
  grid.head = std::min(grid.head, lists.layout.extent.head);
  Job job = planner.staging().job_with_table(programs::kLists, grid);
  job.uses[BIND_KEY_INDICES] = {lists, each_query};
  job.work_per_item = kWorkPerElement * static_cast<double>(lists.layout.extent.column);
  return job;
}

}  // namespace

int64_t compute_units_of(const drivers::Capabilities& device) {
  if (device.compute_units != 0) return device.compute_units;
  return device.kind == drivers::Kind::discrete ? 96 : 16;
}

int combine_lanes(int64_t splits) { return 1 << log2_within(splits / kPartialsPerLane, 1, 32); }

Tensor take_partials(Planner& planner, const Decode& splits, Axes extent) {
  extent.column = int64_t{kVec4} * splits.partial_vec4s * splits.most_splits;
  return planner.staging().take("the splits' workspace", core::dense_layout(core::DType::f32, extent));
}

Job combine_job(const core::Problem& problem, const Planner& planner, const Decode& splits, const Tensor& partials,
                const Tensor& lse, const Tensor& out) {
  Axes grid = planner.tile_grid(Tiled::rows, 1);
  grid.column = splits.partial_vec4s - 1;
  Job combine = planner.job_with_checks(programs::kCombine, grid);
  combine.params.decode = splits;
  combine.pipeline.constants[kLacksIndices] = planner.lacks_indices() ? 1 : 0;
  if (problem.v_format == core::Format::e4m3) combine.pipeline.constants[kValueFormat] = kE4m3;  // It has scales.
  combine.items_per_group = static_cast<int>(programs::kCombine.threads) / splits.combine_lanes;
  combine.work_per_item = kWorkPerElement * kVec4 * splits.most_splits;
  combine.uses[BIND_SOURCE] = {partials, kEachHead};
  combine.uses[BIND_LSE] = {lse, kEachHead};
  combine.uses[BIND_RESULT] = {out, kEachHead};
  return combine;
}

int64_t mean_keys(const core::Problem& problem) {
  const int sequences = problem[Operand::cu_seqlens_k] ? std::max(problem.batch, 1) : 1;
  return std::min(problem.expected_kv_len, problem.kv_len / sequences);
}

SplitKv::SplitKv(const core::Problem& problem, const drivers::Capabilities& device, int short_rows)
    : problem_(problem),
      short_rows_(short_rows),
      program_(program_for(packed_rows(), is_quantised(problem))),
      decode_(splits_on(device)) {}

int SplitKv::alignment() const { return std::max(chunk_width(problem_.k_format), chunk_width(problem_.v_format)); }

// Gives the rows that share their keys. Most short sequences of a mixed batch have one query.
int64_t SplitKv::packed_rows() const {
  return int64_t{problem_.group_size()} * (lists_keys() || short_rows_ != 0 ? 1 : problem_.expected_q_len);
}

int64_t SplitKv::expected_keys() const {
  return lists_keys() ? problem_[Operand::key_indices].extent.column : problem_.expected_kv_len;
}

// With key_indices, the grid's head axis counts the tiles of one query's heads.
int SplitKv::items_per_kv_head() const { return lists_keys() ? divide_up(problem_.group_size(), program_.block_m) : 1; }

Decode SplitKv::splits_on(const drivers::Capabilities& device) const {
  const int64_t key_sets = lists_keys() ? problem_[Operand::q].extent.batch * problem_.q_len : problem_.batch;
  const int64_t row_tiles = key_sets * problem_.kv_heads * divide_up(packed_rows(), program_.block_m);
  const int64_t key_tiles = std::max<int64_t>(divide_up(expected_keys(), program_.block_n), 1);
  const int64_t resident = resident_groups(program_, device);
  // The number of splits depends on the batch, so a call that must not has only one.
  const int64_t limit = problem_.has(core::Feature::batch_invariant) ? 1 : std::min(key_tiles, kMostSplits);
  const auto splits_for = [&](int64_t waves) {
    return std::clamp<int64_t>(waves * resident / std::max<int64_t>(row_tiles, 1), 1, limit);
  };
  // A mixed batch looks only among the counts that kLongestSplit leaves it.
  const int64_t least = short_rows_ != 0 ? divide_up(key_tiles * program_.block_n, kLongestSplit) : 1;
  int64_t longest = program_.block_n *
                    divide_up(key_tiles, fastest_splits(row_tiles, key_tiles, resident, least, splits_for(kMostWaves)));
  if (problem_.may_have_uneven_keys() && !lists_keys()) longest = std::min(longest, kLongestSplit);
  const int64_t most = std::min(divide_up(key_tiles * program_.block_n, longest), splits_for(kMostWaves));
  const int64_t chunks = divide_up(problem_.value_dim, chunk_width(problem_.v_format));
  const auto threads = static_cast<int>(program_.threads);
  return {.filling_splits = static_cast<int>(std::min(splits_for(1), most)),
          .most_splits = static_cast<int>(most),
          .longest_split = static_cast<int>(longest),
          .partial_vec4s = static_cast<int>(1 + chunks * chunk_width(problem_.v_format) / kVec4),
          .team_size_log2 = log2_within(chunks, threads * kDecodeLoads / program_.block_n, threads),
          .combine_lanes = combine_lanes(most),
          .split_unit = program_.block_n};
}

void SplitKv::specialise(Job& job) const {
  job.pipeline.constants[kListsKeys] = lists_keys() ? 1 : 0;
  job.pipeline.constants[kMixedBatch] = short_rows_ != 0 ? 1 : 0;
  job.params.decode = decode_;
}

Axes SplitKv::grid_of_splits(const Planner& planner) const {
  Axes grid{problem_.batch, problem_.kv_heads};
  if (lists_keys()) {
    grid = planner.tile_grid(Tiled::rows, 1);
    grid.head = int64_t{problem_.kv_heads} * items_per_kv_head();
  } else if (short_rows_ == 0) {
    grid = planner.tile_grid(Tiled::rows, program_.block_m, problem_.group_size());
  }
  grid.column = decode_.most_splits;
  return grid;
}

Job SplitKv::splits_job(const Planner& planner, const Tensor& partials, const Tensor& lists) const {
  const int64_t one_unless_varlen = problem_[Operand::cu_seqlens_q] ? 0 : 1;
  const bool has_whole_tiles = lists_keys() && problem_.group_size() % program_.block_m == 0;
  const Axes row_run{one_unless_varlen, has_whole_tiles ? program_.block_m : problem_.group_size(),
                     lists_keys() ? one_unless_varlen : 0, 0};
  Job job = planner.job_with_scores(program_, grid_of_splits(planner), row_run);
  specialise(job);
  // The kernel does without these, or asks about them as it runs, which saves pipelines.
  job.pipeline.constants[kQueryFormat] = job.pipeline.constants[kPaged] = job.pipeline.constants[kUsesVec8] = 0;
  job.pipeline.constants[kGeneral] = problem_.is_plain() ? 0 : 1;
  // Its general programs test a dense mask by themselves.
  const Masks& masks = job.params.masks;
  if (masks.by_rows.format == kAbsent && masks.ranges.format == kAbsent) job.pipeline.constants[kMasked] = 0;
  job.uses[BIND_RESULT] = {partials, row_run};
  job.uses[BIND_KEY_INDICES] = {lists, {row_run.batch, 1, row_run.row, 0}};
  for (const int binding : {BIND_K, BIND_V, BIND_KEY_INDICES}) job.uses[binding].items_per_head = items_per_kv_head();
  for (const int binding : {BIND_Q, BIND_MASK, BIND_BIAS, BIND_RESULT}) {
    job.uses[binding].items_per_head = has_whole_tiles ? 1 : items_per_kv_head();
  }
  const int64_t keys = short_rows_ != 0 ? mean_keys(problem_) : expected_keys();
  job.work_per_item = kWorkPerElement * (problem_.head_dim + problem_.value_dim) *
                      static_cast<double>(divide_up(keys, decode_.most_splits));
  return job;
}

Tensor SplitKv::add_splits(Planner& planner, const Tensor& out) const {
  Axes extent = out.layout.extent;
  if (short_rows_ != 0) extent.row = std::min(extent.row, int64_t{problem_.batch} * short_rows_);
  const Tensor partials = take_partials(planner, decode_, extent);
  const Tensor lists = planner.staging().within_reach(Operand::key_indices);
  Job splits = splits_job(planner, partials, lists);
  splits.may_overlap = short_rows_ != 0;
  planner.add(splits);
  if (lists_keys()) {
    Job check = check_of_lists(planner, lists, splits.uses[BIND_KEY_INDICES].per_item);
    check.may_overlap = true;  // Only the combine reads what it finds.
    planner.add(check);
  }
  return partials;
}

void SplitKv::add_combine(Planner& planner, const Tensor& partials, const Tensor& lse, const Tensor& out) const {
  Job combine = combine_job(problem_, planner, decode_, partials, lse, out);
  if (short_rows_ != 0) combine.grid = {problem_.batch, problem_.heads, short_rows_, combine.grid.column};
  specialise(combine);
  planner.add(combine);
}

}  // namespace anyattn::shader
