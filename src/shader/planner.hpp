// From a problem and a family's programs to jobs. It is pure, and needs no device.
#pragma once

#include <vector>

#include "core/problem.hpp"
#include "shader/job.hpp"
#include "shader/staging.hpp"

namespace anyattn::shader {

// What a family's programs have in common.
struct Demands {
  int alignment = kQuad;  // of rows and their lengths, in elements. Other tensors but caches are copied, and padded.
  uint32_t subgroup_size = 0;     // for drivers::Pipeline
  double work_per_operation = 1;  // less for programs that are faster than the portable ones
  bool rounds_queries = false;    // an f32 q over 16-bit keys is first copied in their dtype
  bool in_octets = false;         // kInOctets, which needs that alignment
  bool is_portable = false;       // they are built on tiles.slang
};

// Whether k and v are a cache that lacks this alignment. It is read in place all the same, with kLooseKeys.
bool reads_a_loose_cache(const core::Problem& problem, int alignment);

// The axis that a program's groups share out among themselves.
enum class Tiled : uint8_t { rows, keys };

// Grids: entries, heads, tiles of `lines` as sequence.slang finds them, and runs of `columns`. Use it once.
class Planner {
 public:
  Planner(const core::Problem& problem, const drivers::Capabilities& device, const Demands& demands);

  Schedule forward(const Program& program);
  // dbias and dsinks come from the portable programs.
  Schedule backward(const Program& dq_program, const Program& dk_dv_program);

  // The parts of those, for a family that has other jobs.
  [[nodiscard]] Staging& staging() { return staging_; }
  [[nodiscard]] core::Axes tile_grid(Tiled tiled, int lines, int folds = 1) const;
  // `row_run` is the entries and query heads of one item.
  [[nodiscard]] Job job_with_scores(const Program& program, const core::Axes& grid, const core::Axes& row_run) const;
  // A staged output, which in a packed batch is first filled for the rows that lie outside every sequence.
  Tensor result(core::Operand operand, Tiled tiled);
  void add(const Job& job) { jobs_.push_back(job); }
  Schedule finish(int block_q, int block_kv);

 private:
  [[nodiscard]] bool is_packed(Tiled tiled) const;
  [[nodiscard]] double work_per_step(const Program& program, int result_columns) const;
  [[nodiscard]] Job portable_job(const Program& program, const core::Axes& grid, const core::Axes& row_run) const;
  [[nodiscard]] Job tiled_job(const Program& program, Tiled tiled, int64_t columns) const;
  void add_row_terms(const Tensor& lse, const Tensor& d_out);
  void add_row_factors(const Tensor& lse);
  void add_key_gradients(Job job, const Tensor& dk, const Tensor& dv);
  void add_bias_gradient(const Tensor& d_out);
  void add_sink_gradient();

  const core::Problem& problem_;
  Demands demands_;
  Staging staging_;
  Tensor q_;
  Tensor k_;
  Tensor v_;
  Tensor mask_;
  Tensor bias_;
  std::vector<Job> jobs_;
};

}  // namespace anyattn::shader
