#include "shader/planner.hpp"

#include <algorithm>
#include <limits>

#include "core/rounding.hpp"
#include "shader/copies.hpp"
#include "shader/lowering.hpp"
#include "shader/programs.hpp"

namespace anyattn::shader {
namespace {

using core::Axes;
using core::Feature;
using core::Operand;

// No back end may copy a cache, and quantised keys or values always count as one.
bool reads_in_place(const core::Problem& problem) { return problem.reads_a_cache() || is_quantised(problem); }

Tensor staged_kv(Staging& staging, const core::Problem& problem, Operand operand, int alignment) {
  return reads_in_place(problem) ? staging.within_reach(operand)
                                 : staging.aligned(operand, alignment, problem[operand].dtype);
}

// An e4m3 q is widened first, which is exact.
Tensor staged_q(Staging& staging, const core::Problem& problem, const ProgramTraits& traits) {
  const core::DType given = problem[Operand::q].dtype;
  return staging.aligned(Operand::q, traits.alignment,
                         traits.rounds_q || given == core::DType::e4m3 ? problem.compute_type : given);
}

// The runs of a portable program share the columns evenly, and each takes two, three or four quarters of block_d.
int64_t columns_of_a_run(const Program& program, int64_t columns) {
  const int64_t runs = std::max<int64_t>(divide_up(columns, program.block_d), 1);
  return std::max<int64_t>(round_up(divide_up(columns, runs), program.block_d / 4), program.block_d / 2);
}

}  // namespace

bool is_quantised(const core::Problem& problem) {
  return core::traits_of(problem.k_format).is_quantised() || core::traits_of(problem.v_format).is_quantised();
}

// The loads of blocks take any address that the core lets them have.
bool reads_an_unaligned_cache(const core::Problem& problem, int alignment) {
  const auto fits = [&](Operand operand, core::Format format) {
    return core::traits_of(format).has_blocks() || is_aligned(problem[operand], alignment);
  };
  return reads_in_place(problem) && !(fits(Operand::k, problem.k_format) && fits(Operand::v, problem.v_format));
}

Planner::Planner(const core::Problem& problem, const drivers::Capabilities& device, const ProgramTraits& traits,
                 Mixing mixing)
    : problem_(problem),
      traits_(traits),
      staging_(problem, device.binding_bytes, mixing, lowering_for(problem, device.kind, traits.is_split_kv)),
      q_(staged_q(staging_, problem, traits)),
      k_(staged_kv(staging_, problem, Operand::k, traits.alignment)),
      v_(staged_kv(staging_, problem, Operand::v, traits.alignment)),
      mask_(staging_.within_reach(Operand::mask)),
      bias_(staging_.within_reach(Operand::bias)),
      jobs_(jobs_that_lower(problem, staging_, mask_, bias_)) {}

Job Planner::forward_job(const Program& program, const Tensor& lse, const Tensor& out, int packed_heads) const {
  Job job = tiled_job(program, Tiled::rows, out.layout.extent.column, packed_heads);
  job.uses[BIND_LSE] = {lse, job.uses[BIND_Q].per_item};
  job.uses[BIND_RESULT] = {out, {1, packed_heads, 0, 0}};
  return job;
}

Schedule Planner::backward(const Program& dq_program, const Program& dk_dv_program) {
  return backward(dq_program, [&](const BackwardTensors& tensors) {
    const auto& [d_out, dq, dk, dv] = tensors;
    const int64_t key_columns = std::max(dk.layout.extent.column, dv.layout.extent.column);
    Job key_job = tiled_job(dk_dv_program, Tiled::keys, key_columns);
    key_job.uses[BIND_D_OUT] = {d_out, key_job.uses[BIND_Q].per_item};
    if (problem_.q_len == 0) key_job.params.attention.group_size = 1;  // No query head adds anything.
    Job job = tiled_job(dq_program, Tiled::rows, dq.layout.extent.column);
    add_order(key_job, Tiled::keys, dk_dv_program);
    add_order(job, Tiled::rows, dq_program);
    add_key_gradients(key_job, dk, dv);

    job.uses[BIND_D_OUT] = {d_out, job.uses[BIND_Q].per_item};
    job.uses[BIND_RESULT] = {dq, kEachHead};
    job.may_overlap = true;
    add(job);
  });
}

Schedule Planner::backward(const Program& program, const std::function<void(const BackwardTensors&)>& add_products) {
  // Without queries every gradient is zero, and the kernels could take hours to walk through the batch and the heads.
  // They still run beside lengths or offsets, since a bad one must give NaN.
  if (problem_[Operand::q].element_count() == 0 && !staging_.has_indices()) {
    for (const Operand gradient :
         {Operand::dk, Operand::dv, Operand::dbias, Operand::dsinks, Operand::d_relative_bias}) {
      if (problem_[gradient]) add(fill_job(0, staging_.as_given(gradient)));
    }
    return finish(program);
  }
  const Tensor d_out = staging_.aligned(Operand::d_out, traits_.alignment, q_.layout.dtype);
  const Tensor dq = result(Operand::dq, Tiled::rows);
  const Tensor dk = result(Operand::dk, Tiled::keys);
  const Tensor dv = result(Operand::dv, Tiled::keys);
  const Tensor lse = staging_.within_reach(Operand::lse);
  add_row_statistics(lse, d_out);
  if (problem_.may_have_coarse_lse()) add_row_factors(lse);
  if (staging_.masks().by_keys.format != kAbsent) add(job_that_transposes(problem_, staging_));
  add_products({d_out, dq, dk, dv});
  if (problem_[Operand::dbias]) add_bias_gradient(d_out);
  if (problem_[Operand::dsinks]) add_sink_gradient();
  if (problem_[Operand::d_relative_bias]) add_relative_bias_gradient(d_out);
  return finish(program);
}

bool Planner::lacks_indices() const { return !staging_.has_indices() && !problem_.has(Feature::paged); }

bool Planner::is_varlen(Tiled tiled) const {
  return static_cast<bool>(problem_[tiled == Tiled::rows ? Operand::cu_seqlens_q : Operand::cu_seqlens_k]);
}

Axes Planner::tile_grid(Tiled tiled, int block_m, int packed_heads) const {
  const int heads = (tiled == Tiled::rows ? problem_.heads : problem_.kv_heads) / packed_heads;
  const int64_t length = int64_t{packed_heads} * (tiled == Tiled::rows ? problem_.q_len : problem_.kv_len);
  if (!is_varlen(tiled)) return {problem_.batch, heads, divide_up(length, block_m)};
  return {std::min(problem_.batch, 1), heads, length == 0 ? 0 : length / block_m + problem_.batch};
}

double Planner::work_per_tile(const Program& program, int result_columns) const {
  const int dp_columns = problem_.pass == core::Pass::backward ? problem_.value_dim : 0;
  return 2.0 * program.block_m * program.block_n * (problem_.head_dim + dp_columns + result_columns);
}

Job Planner::job_with_scores(const Program& program, const Axes& grid, const Axes& row_run) const {
  Job job = staging_.job_with_table(program, grid);
  job.pipeline.constants[kQueryFormat] = format_of(q_.layout.dtype);
  job.pipeline.constants[kKeyFormat] = format_of(problem_.k_format);
  job.pipeline.constants[kValueFormat] = format_of(problem_.v_format);
  job.pipeline.constants[kGeneral] = problem_.has_plain_scores() && !problem_.has(Feature::dropout) ? 0 : 1;
  job.pipeline.constants[kMasked] = problem_.has_masks() || staging_.masks().by_rows.format != kAbsent ? 1 : 0;
  job.pipeline.constants[kRelative] = problem_.has(Feature::relative_bias) ? 1 : 0;
  job.pipeline.constants[kPaged] = problem_.has(Feature::paged) ? 1 : 0;
  job.pipeline.constants[kUsesVec8] = traits_.uses_vec8 ? 1 : 0;
  job.pipeline.constants[kUnalignedKv] = reads_an_unaligned_cache(problem_, traits_.alignment) ? 1 : 0;
  job.pipeline.constants[kRenormalises] = problem_.may_have_coarse_lse() ? 1 : 0;

  const Axes key_run{problem_.has(Feature::paged) ? 0 : row_run.batch, std::min<int64_t>(row_run.head, 1), 0, 0};
  const int64_t items_per_run = row_run.head == 1 ? problem_.group_size() : 1;
  job.uses[BIND_Q] = {q_, row_run};
  job.uses[BIND_K] = {k_, key_run, items_per_run};
  job.uses[BIND_V] = {v_, key_run, items_per_run};
  job.uses[BIND_MASK] = {mask_, row_run};
  job.uses[BIND_BIAS] = {bias_, row_run};
  return job;
}

Job Planner::job_with_checks(const Program& program, const Axes& grid) const {
  Job job = staging_.job_with_table(program, grid);
  job.pipeline.constants[kMasked] = problem_.has(Feature::block_mask) ? 1 : 0;
  return job;
}

Tensor Planner::result(Operand operand, Tiled tiled) {
  const bool is_lse = operand == Operand::lse;
  const Tensor staged =
      is_lse ? staging_.within_reach(operand) : staging_.aligned(operand, traits_.alignment, problem_[operand].dtype);
  if (staged.layout && is_varlen(tiled)) {
    Job fill = is_lse ? fill_job(-std::numeric_limits<float>::infinity(), staged) : fill_job(0, in_words(staged));
    fill.may_overlap = true;  // Only the staging, the lowering and other fills come before it.
    add(fill);
  }
  return staged;
}

// The matrix programs begin their tiles at the first key in use, and so need no second pipeline to hide earlier ones.
Job Planner::portable_job(const Program& program, const Axes& grid, const Axes& row_run) const {
  Job job = job_with_scores(program, grid, row_run);
  job.pipeline.constants[kHidesFirstKeys] = problem_.may_hide_first_keys() ? 1 : 0;
  return job;
}

Job Planner::matrix_job(const Program& program, const Axes& grid, const Axes& row_run, Tiled tiled) const {
  Job job = job_with_scores(program, grid, row_run);
  job.pipeline.subgroup_size = traits_.subgroup_size;
  auto& constants = job.pipeline.constants;
  constants[kHeadColumns] = round_up(problem_.head_dim, traits_.column_unit);
  constants[kValueColumns] = round_up(problem_.value_dim, traits_.column_unit);
  constants[kBiasFormat] = format_of(bias_.layout.dtype);
  const bool has_pairs = bias_.layout && size_of(bias_.layout.dtype) == 2 && is_aligned(bias_.layout, 2);
  constants[kBiasInPairs] = has_pairs && !problem_.may_hide_first_keys() ? 1 : 0;
  constants[kModifies] = problem_.features.has_any({Feature::softcap, Feature::alibi}) ? 1 : 0;
  constants[kDrops] = problem_.has(Feature::dropout) ? 1 : 0;
  const Operand of_rows = problem_[Operand::dq] ? Operand::dq : Operand::out;
  constants[kWideResult] = problem_[tiled == Tiled::rows ? of_rows : Operand::dk].dtype == core::DType::f32 ? 1 : 0;
  constants[kLacksIndices] = lacks_indices() ? 1 : 0;
  return job;
}

Job Planner::tiled_job(const Program& program, Tiled tiled, int64_t columns, int packed_heads) const {
  Axes grid = tile_grid(tiled, program.block_m, packed_heads);
  grid.column = divide_up(columns, program.block_d);
  const bool tiles_queries = tiled == Tiled::rows;
  const int heads = tiles_queries ? 1 : problem_.group_size();
  const Axes row_run{is_varlen(tiled) ? 0 : 1, heads * packed_heads, 0, 0};
  Job job = traits_.is_portable ? portable_job(program, grid, row_run) : matrix_job(program, grid, row_run, tiled);
  if (traits_.is_portable) job.pipeline.constants[kValueColumns] = columns_of_a_run(program, columns);
  job.pipeline.constants[kPacks] = packed_heads > 1 ? 1 : 0;
  if (tiles_queries && packed_heads == 1) {
    job.uses[BIND_MASK].per_item.row = job.uses[BIND_BIAS].per_item.row = program.block_m;
  }
  const int64_t tiles = divide_up(tiles_queries ? problem_.expected_kv_len : problem_.expected_q_len, program.block_n);
  job.work_per_item = traits_.work_per_operation * work_per_tile(program, (tiles_queries ? 1 : 2) * program.block_d) *
                      static_cast<double>(heads * tiles);
  return job;
}

void Planner::add_order(Job& job, Tiled tiled, const Program& program) {
  std::optional<Job> order = job_that_orders(problem_, staging_, job, tiled, program.block_m);
  if (!order) return;
  order->may_overlap = jobs_.back().pipeline.program == order->pipeline.program;
  add(*order);
}

void Planner::add_row_statistics(const Tensor& lse, const Tensor& d_out) {
  const Program& program = programs::kRowStatistics;
  Job job = staging_.job_with_table(program, tile_grid(Tiled::rows, program.block_m));
  job.uses[BIND_SAVED_OUT] = {staging_.aligned(Operand::out, kVec4, problem_[Operand::out].dtype), kEachHead};
  job.uses[BIND_SAVED_LSE] = {lse, kEachHead};
  job.uses[BIND_D_LSE] = {staging_.within_reach(Operand::d_lse), kEachHead};
  job.uses[BIND_D_OUT] = {d_out, kEachHead};
  job.work_per_item = kWorkPerElement * program.block_m * problem_.value_dim;
  add(job);
}

void Planner::add_row_factors(const Tensor& lse) {
  const Program& program = programs::kRowFactors;
  const Axes row_run{is_varlen(Tiled::rows) ? 0 : 1, 1, 0, 0};
  Job job = portable_job(program, tile_grid(Tiled::rows, program.block_m), row_run);
  job.uses[BIND_V] = {};
  job.uses[BIND_LSE] = {lse, row_run};
  job.uses[BIND_MASK].per_item.row = job.uses[BIND_BIAS].per_item.row = program.block_m;
  job.uses[BIND_RESULT] = {staging_.row_factors(), row_run};
  job.work_per_item = 2.0 * program.block_m * problem_.head_dim * round_up(problem_.expected_kv_len, program.block_n);
  job.may_overlap = true;
  add(job);
}

// dv takes the mask's binding. With plain scores a mask moves to the bias's, and with others each gradient gets a job
// of its own.
void Planner::add_key_gradients(Job job, const Tensor& dk, const Tensor& dv) {
  job.uses[BIND_RESULT] = {dk, kEachHead};
  job.params.outputs = kDk;
  const bool is_plain = job.pipeline.constants[kGeneral] == 0;
  if (is_plain) job.uses[BIND_BIAS] = job.uses[BIND_MASK];
  if (mask_.layout && !is_plain) {
    add(job);
    job.uses[BIND_RESULT] = {dv, kEachHead};
    job.params.outputs = kDv;
    job.may_overlap = true;
  } else {
    job.uses[BIND_DV] = {dv, kEachHead};
    job.params.outputs |= kDv;
  }
  add(job);
}

void Planner::add_bias_gradient(const Tensor& d_out) {
  const Program& program = programs::kBiasGradient;
  const Tensor dbias = staging_.within_reach(Operand::dbias);
  const Axes& extent = dbias.layout.extent;
  const Axes grid{extent.batch, extent.head, divide_up(extent.row, program.block_m),
                  divide_up(extent.column, program.block_n)};
  const auto summed = [](int64_t kept, int64_t all) { return static_cast<unsigned>(kept == 1 ? all : 1); };
  const int heads_with_queries = problem_.q_len == 0 ? 0 : problem_.heads;
  const Index repeats{summed(extent.batch, problem_.batch), summed(extent.head, heads_with_queries),
                      summed(extent.row, divide_up(problem_.q_len, program.block_m)),
                      summed(extent.column, divide_up(problem_.kv_len, program.block_n))};
  const Axes row_run{extent.batch == 1 ? 0 : 1, extent.head == 1 ? 0 : 1, 0, 0};
  Job job = portable_job(program, grid, row_run);
  job.uses[BIND_D_OUT] = {d_out, row_run};
  job.uses[BIND_RESULT] = {dbias, {1, 1, program.block_m, program.block_n}};
  job.params.repeats = repeats;
  job.work_per_item = work_per_tile(program, 0) * repeats.batch * repeats.head * repeats.row * repeats.column;
  add(job);
}

// The strips are counted as in kernels/strips.slang.
void Planner::add_relative_bias_gradient(const Tensor& d_out) {
  const auto tiles = [&](Tiled tiled, int size) {
    const Axes grid = tile_grid(tiled, size);
    return is_varlen(tiled) ? std::max<int64_t>(grid.row, problem_.batch) : grid.batch * grid.row;
  };
  const int64_t strips = kStripRows / kStripKeys * tiles(Tiled::rows, kStripRows) + tiles(Tiled::keys, kStripKeys);
  const Tensor sums = staging_.take("the sums for d_relative_bias",
                                    core::dense_layout(core::DType::f32, {1, problem_.heads, strips, kStripSums}));
  const int64_t sequences = tile_grid(Tiled::rows, kStripRows).batch;
  const Axes grid{sequences, problem_.heads, strips / std::max<int64_t>(sequences, 1)};
  const Axes row_run{is_varlen(Tiled::rows) ? 0 : 1, 1, 0, 0};
  Job first = portable_job(programs::kStripSums, grid, row_run);
  first.uses[BIND_D_OUT] = {d_out, row_run};
  first.uses[BIND_RESULT] = {sums, {0, 1, 0, 0}};
  const int longest = std::min(problem_.expected_q_len, problem_.expected_kv_len);
  first.work_per_item = work_per_tile(programs::kStripSums, 0) * (divide_up(longest, kStripRows) + 1);
  first.may_overlap = true;
  add(first);

  const Tensor gradient = staging_.within_reach(Operand::d_relative_bias);
  Job second = job_with_checks(programs::kRelativeGradient, gradient.layout.extent);
  second.uses[BIND_SOURCE] = {sums, {0, 1, 0, 0}};
  second.uses[BIND_RESULT] = {gradient, kEachElement};
  second.work_per_item = kWorkPerElement * (problem_.batch + 1.0 * strips * kStripSums / second.grid.column);
  add(second);
}

void Planner::add_sink_gradient() {
  Job job = job_with_checks(programs::kSinkGradient, {.head = problem_.heads});
  job.uses[BIND_RESULT] = {staging_.within_reach(Operand::dsinks), {0, 1, 0, 0}};
  job.work_per_item = kWorkPerElement * problem_.batch * problem_.expected_q_len;
  add(job);
}

}  // namespace anyattn::shader
