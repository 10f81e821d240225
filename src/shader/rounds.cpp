#include "shader/rounds.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/rounding.hpp"
#include "rules/visibility.h"
#include "shader/lowering.hpp"
#include "shader/programs.hpp"
#include "shader/split_kv.hpp"

namespace anyattn::shader {
namespace {

using core::Operand;

constexpr const Program& kProgram = programs::kFiveProducts;
// A group takes at most about this many rows of queries in a round. Fewer need less memory, but each round loads and
// stores dk and dv, which takes an H200 about 20 microseconds.
constexpr std::array kRowsPerRound = {1024, 512, 256};
constexpr int64_t kLeastRowsPerPart = 64;
constexpr uint64_t kMostBytes = uint64_t{256} << 20;
constexpr double kMostBytesPerHead = 64 << 20;  // Memory is scarcest where sequences are long.

int64_t key_tiles(const core::Problem& problem) { return divide_up(problem.kv_len, kProgram.block_m); }

// Counts the rows of queries that each key meets.
int64_t rows_per_key(const core::Problem& problem) { return int64_t{problem.group_size()} * problem.q_len; }

// Each compute unit holds two groups. Under a causal mask half of them find no work, and the rest must even out.
int64_t parts_for(const core::Problem& problem, const drivers::Capabilities& device) {
  const int64_t wanted = compute_units_of(device) * (problem.window_right == rules::kUnbounded ? 2 : 6);
  const int64_t groups = key_tiles(problem) * problem.batch * problem.kv_heads;
  const int64_t most = std::min(divide_up(rows_per_key(problem), kLeastRowsPerPart),
                                divide_up(int64_t{problem.q_len}, kProgram.block_n));
  return std::clamp<int64_t>((wanted + groups / 2) / groups, 1, most);
}

}  // namespace

Rounds::Rounds(const core::Problem& problem, const drivers::Capabilities& device, int rows_per_round)
    : problem_(problem), parts_(parts_for(problem, device)) {
  const int64_t steps_per_part = divide_up(problem.q_len, kProgram.block_n * parts_);
  const int64_t most = std::min(divide_up(rows_per_key(problem), rows_per_round * parts_), steps_per_part);
  slots_ = divide_up(key_tiles(problem), most);
  count_ = divide_up(key_tiles(problem), slots_);
}

// Where a tile of keys meets few of the queries, most groups of a round would wait for the others.
std::optional<Rounds> Rounds::of(const core::Problem& problem, const drivers::Capabilities& device) {
  const bool is_sparse = problem.has(core::Feature::varlen) || problem.window_left != rules::kUnbounded ||
                         lowering_for(problem, device.kind, false) != Lowering::none;
  const bool is_small = problem[Operand::k].element_count() == 0 || rows_per_key(problem) < 2 * kLeastRowsPerPart;
  if (is_sparse || is_small || std::max(problem.head_dim, problem.value_dim) > kProgram.block_d) return {};
  const double most_bytes =
      std::min(static_cast<double>(std::min(kMostBytes, device.binding_bytes - drivers::kBindingAlignment)),
               kMostBytesPerHead * problem.batch * problem.heads);
  for (const int rows : kRowsPerRound) {
    const Rounds rounds(problem, device, rows);
    const core::Axes extent = rounds.extent_of_sums();
    if (1.0 * kWordBytes * extent.batch * extent.head * extent.row * extent.column <= most_bytes) return rounds;
  }
  return {};
}

core::Axes Rounds::extent_of_sums() const {
  return {problem_.batch, problem_.kv_heads, 1 + slots_ * rows_per_key(problem_) + 2 * parts_ * problem_.kv_len,
          round_up(std::max(problem_.head_dim, problem_.value_dim), kVec4)};
}

Schedule Rounds::plan(Planner& planner) const {
  Schedule schedule = planner.backward(kProgram, [&](const BackwardTensors& tensors) { add_jobs(planner, tensors); });
  std::swap(schedule.block_q, schedule.block_kv);  // The program's rows are keys.
  return schedule;
}

void Rounds::add_jobs(Planner& planner, const BackwardTensors& tensors) const {
  const Tensor sums =
      planner.staging().take("the sums of the gradients", core::dense_layout(core::DType::f32, extent_of_sums()));
  const core::Axes row_run{1, problem_.group_size(), 0, 0};
  // The tiles that fill up the last slots have no keys, and only clear their chunks.
  Job job = planner.portable_job(kProgram, {problem_.batch, problem_.kv_heads, slots_ * count_, parts_}, row_run);
  job.pipeline.constants[kValueColumns] = round_up(sums.layout.extent.column, kProgram.block_d / 2);
  job.uses[BIND_D_OUT] = {tensors.d_out, row_run};
  job.uses[BIND_RESULT] = {sums, kEachHead};
  if (job.pipeline.constants[kGeneral] == 0) job.uses[BIND_BIAS] = job.uses[BIND_MASK];
  job.work_per_item = 2.0 * kProgram.block_m * (problem_.head_dim + problem_.value_dim + 3 * kProgram.block_d) *
                      static_cast<double>(divide_up(rows_per_key(problem_), parts_ * count_));
  for (int64_t round = 0; round < count_; ++round) {
    job.params.repeats = index_of({slots_, parts_, count_, round});
    planner.add(job);
  }
  for (const auto& [gradient, outputs] : {std::pair{tensors.dq, 0U}, {tensors.dk, kDk}, {tensors.dv, kDv}}) {
    const Tiled tiled = outputs == 0 ? Tiled::rows : Tiled::keys;
    Job total = planner.job_with_checks(programs::kTotals, planner.tile_grid(tiled, programs::kTotals.block_m));
    total.uses[BIND_SOURCE] = {sums, kEachHead, outputs == 0 ? problem_.group_size() : 1};
    total.uses[BIND_RESULT] = {gradient, kEachHead};
    total.params.repeats = job.params.repeats;
    total.params.outputs = outputs;
    total.work_per_item = kWorkPerElement * programs::kTotals.block_m * kProgram.block_d *
                          static_cast<double>(outputs == 0 ? slots_ : parts_);
    total.may_overlap = outputs != 0;
    planner.add(total);
  }
}

}  // namespace anyattn::shader
