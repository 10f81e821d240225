// This family runs forward for 1 to 16 queries, with split-KV and packed GQA, on every GPU from Ampere on.
#include "cuda/host/family.hpp"

#include <algorithm>
#include <bit>

#include "core/error.hpp"
#include "core/rounding.hpp"
#include "core/tile_mask.hpp"
#include "cuda/decode/arguments.hpp"
#include "cuda/decode/instances.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/cost.hpp"
#include "cuda/host/executable.hpp"
#include "cuda/host/filling.hpp"
#include "rules/visibility.h"

namespace anyattn::cuda::decode {
namespace {

using core::Feature;
using core::Operand;

const Instances& instances(core::DType compute_type) {
  return made_once_for(compute_type, []<class T>(T /*element*/) { return instances_of<T>(); });
}

// The splits check the pages that they read, which leaves out those that the tile mask hides, and pass on what they
// find only through their rows in use.
bool needs_index_check(const core::Problem& problem) {
  return problem.has(Feature::paged) &&
         (problem[Operand::q_lengths] || problem.has_masks() || problem.has(Feature::bias));
}

bool needs_table(const core::Problem& problem) {
  return problem.has(Feature::varlen) || (problem.batch > 1 && has_device_lengths(problem));
}

SplitKv plan_split_kv(const core::Problem& problem, const Gpu& gpu, const Instance& instance) {
  SplitKv split_kv{};
  split_kv.planned_rows = problem.expected_q_len * problem.group_size();
  const int tile_rows =
      std::clamp(static_cast<int>(std::bit_ceil(static_cast<unsigned>(split_kv.planned_rows))), 16, instance.block_q);
  // Loads from an unaligned cache may not overlap the GEMMs, so each tile takes much longer.
  split_kv.fewest_keys = has_unaligned_cache(problem) ? instance.block_kv : 128;
  split_kv.row_warps = tile_rows / 16;
  split_kv.row_tiles = divide_up(split_kv.planned_rows, tile_rows);
  // One block keeps a multiprocessor's loads going, unless it has much to compute; and fewer splits merge sooner.
  const int blocks = gpu.multiprocessors * (split_kv.row_warps == 1 && instance.dim <= 128 ? 1 : 2);
  split_kv.blocks_at_once = std::max(blocks / problem.kv_heads / split_kv.row_tiles, 1);
  // A table has room for the splits that length earns, and one more for each sequence and each gap of a varlen batch.
  split_kv.items = needs_table(problem)
                       ? (SplitKv::kMostRounds * split_kv.blocks_at_once) + problem.batch + 3
                       : problem.batch * split_kv.splits_for(problem.kv_len, int64_t{problem.kv_len} * problem.batch);
  return split_kv;
}

class Decode final : public Executable {
 public:
  Decode(const core::Problem& problem, const Gpu& gpu, const Instance& instance)
      : Executable(problem, gpu, instance,
                   {.tile_mask = heads_share_tile_mask(problem), .index_check = needs_index_check(problem)}),
        attend_(instance),
        split_kv_(plan_split_kv(problem, gpu, instance)) {
    make_ready(instance);
    if (needs_table(problem)) {
      splits_ = reserve(split_kv_.items * int64_t{sizeof(Split)});
      first_items_ = reserve(problem.batch * int64_t{sizeof(int)});
    }
    if (!may_split()) return;
    const int64_t bytes_for_each_row =
        int64_t{split_kv_.items} * problem.kv_heads * split_kv_.planned_rows * size_of(core::DType::f32);
    states_ = reserve(2 * bytes_for_each_row);
    values_ = reserve(padded_dim(problem.value_dim, problem.compute_type) * bytes_for_each_row);
  }

 private:
  [[nodiscard]] bool may_split() const { return split_kv_.items > problem().batch; }

  void launch_kernels(Run& run) const override {
    const Params& params = run.params;
    SplitKv split_kv = split_kv_;
    split_kv.splits = splits_.in<Split>(run.workspace);
    split_kv.first_item = first_items_.in<int>(run.workspace);
    split_kv.partial_states = states_.in<float>(run.workspace);
    split_kv.partial_values = values_.in<float>(run.workspace);
    split_kv.v_within_k = is_v_within_k(params);
    if (needs_table(problem())) launch(plan_splits_kernel(), {1}, run.stream, params, split_kv);
    launch(attend_, {int64_t{split_kv.items} * params.kv_heads * split_kv.row_tiles}, run.stream, params, split_kv);
    if (!may_split()) return;
    const int64_t rows = int64_t{params.batch} * params.kv_heads * split_kv.planned_rows;
    const EntryPoint& combine = instances(problem().compute_type).combine_splits;
    launch(combine, {divide_up(rows, combine.threads / 32)}, run.stream, params, split_kv);
  }

  Instance attend_;
  SplitKv split_kv_;
  WorkspaceLayout::Part splits_, first_items_, states_, values_;
};

std::string limit(const core::Problem& problem) {
  if (problem.expected_q_len > kFewQueries) return fmt::format("takes at most {} queries", kFewQueries);
  if (problem.batch == 0 || problem[Operand::q].element_count() == 0) return "does not support empty tensors";
  if (int64_t{problem.q_len} * problem.group_size() >= rules::kPositionLimit)
    return "takes fewer than 2^30 packed GQA rows";
  const bool is_too_wide = problem.compute_type == core::DType::f32 && has_unaligned_cache(problem) &&
                           std::max(problem.head_dim, problem.value_dim) > 128;
  return is_too_wide ? "takes an unaligned f32 cache only up to a head dim of 128" : "";
}

Candidates list_candidates(const core::Problem& problem) {
  const Instances& all = instances(problem.compute_type);
  return candidates_from(has_unaligned_cache(problem) ? all.attend_unaligned : all.attend);
}

// Over aligned pages or uneven lengths, another family may be faster only with few keys, where a block's fixed cost
// dominates; with more rows than one warp takes; with heads that are wide, or much narrower than any instance; and over
// a large cache, which TMA reads faster. Another family's work list costs as much as this one's table.
bool has_rivals(const core::Problem& problem) {
  constexpr int kFewKeys = 256;
  constexpr double kManyElements = 1.5e7;
  const int keys = typical_keys_in_use(problem);
  const int dim = std::max(problem.head_dim, problem.value_dim);
  if (keys <= kFewKeys || dim > core::kNarrowHeadDim || has_unaligned_cache(problem)) return true;
  const bool has_many_rows = problem.expected_q_len * problem.group_size() > 16;
  if (needs_table(problem)) return has_many_rows && wants_work_list(problem);
  if (!problem.has(Feature::paged)) return true;
  const double elements = 1.0 * problem.batch * problem.kv_heads * keys * (problem.head_dim + problem.value_dim);
  const bool suits_tma = problem.page_size % 16 == 0;
  return has_many_rows || (suits_tma && (dim <= 48 || elements > kManyElements));
}

// Every 16 rows of a block count alike, except for loading an unaligned cache.
BlockCosts costs_of(const Instance& instance, const core::Problem& problem, int row_warps) {
  struct PerColumn {
    double per_key, per_unaligned_key, per_work;
  };
  constexpr PerColumn k16Bits{0.037, 0.34, 3.6};
  const PerColumn in_f32{instance.dim > 256 ? 0.46 : 0.21, 0.53, 5.7};
  const PerColumn column = problem.compute_type == core::DType::f32 ? in_f32 : k16Bits;
  const double modifying = (problem.has(Feature::dropout) ? 6.1 : 0) + (problem.has(Feature::bias) ? 2.3 : 0) +
                           (problem.has_masks() ? 3.5 : 0);
  const double loading = has_unaligned_cache(problem) ? column.per_unaligned_key * instance.dim : 0;
  return {.per_step = instance.block_kv * ((((column.per_key * instance.dim) + modifying) * row_warps) + loading),
          .per_work = (1340 + (column.per_work * instance.dim)) * row_warps,
          .latency = {.waits = {.start = 1350, .per_step = 970}, .blocks_per_sm = 2}};
}

double nanoseconds(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  const Instance& instance = *candidates.front();
  const SplitKv split_kv = plan_split_kv(problem, gpu, instance);
  const int keys = std::max(typical_keys_in_use(problem), 1);
  const int splits = split_kv.splits_for(keys, int64_t{keys} * problem.batch);
  const EvenLoad load{1.0 * problem.batch * splits * problem.kv_heads * split_kv.row_tiles,
                      divide_up(divide_up(keys, splits), instance.block_kv), splits, needs_table(problem)};
  return even_nanoseconds(load, costs_of(instance, problem, split_kv.row_warps), problem, gpu);
}

std::unique_ptr<Executable> prepare(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  return std::make_unique<Decode>(problem, gpu, *candidates.front());
}

}  // namespace

Family family() {
  using enum core::Format;
  using enum core::Feature;
  const core::Features features{mask,          bias,   softcap,      alibi,      sinks,
                                dropout,       varlen, mixed_dtypes, value_dim,  wide_heads,
                                deterministic, paged,  key_ranges,   block_mask, relative_bias};
  const core::Support support{{core::Pass::forward}, {f32, f16, bf16}, features};
  return {"decode", support, limit, list_candidates, has_rivals, nanoseconds, prepare};
}

}  // namespace anyattn::cuda::decode
