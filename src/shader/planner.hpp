// The planner turns a problem and a family's programs into jobs. It is pure, and needs no device.
#pragma once

#include <functional>
#include <vector>

#include "core/problem.hpp"
#include "shader/job.hpp"
#include "shader/staging.hpp"

namespace anyattn::shader {

// ProgramTraits say what a family's programs have in common.
struct ProgramTraits {
  // Rows must be whole aligned runs of this many elements. Other tensors are copied and padded, unless they are caches.
  int alignment = kVec4;
  uint32_t subgroup_size = 0;     // See drivers::Pipeline::subgroup_size.
  double work_per_operation = 1;  // It is less for programs that are faster than the portable ones.
  bool rounds_q = false;          // An f32 q over 16-bit keys is first copied in the compute type.
  bool uses_vec8 = false;         // This sets kUsesVec8, which needs an alignment of kVec8.
  bool is_portable = false;       // The programs are those in kernels/portable.
  bool is_split_kv = false;       // The call has no programs but those of split-KV.
  int column_unit = 0;            // The matrix programs round their head dims up to a multiple of this.
};

// Tells whether k or v is quantised, so that the call needs the programs that are built for that.
bool is_quantised(const core::Problem& problem);

// Tells whether k and v are a cache that lacks this alignment. It is read in place all the same, with kUnalignedKv.
bool reads_an_unaligned_cache(const core::Problem& problem, int alignment);

// These are staged.
struct BackwardTensors {
  Tensor d_out;
  Tensor dq;
  Tensor dk;
  Tensor dv;
};

// A Planner is used once. The axes of its grids are the batch, the heads, the tiles of block_m rows as sequence.slang
// finds them, and the runs of block_d columns.
class Planner {
 public:
  Planner(const core::Problem& problem, const drivers::Capabilities& device, const ProgramTraits& traits,
          Mixing mixing = {});

  // Returns the job of a tiled forward program, for results that result() has staged.
  [[nodiscard]] Job forward_job(const Program& program, const Tensor& lse, const Tensor& out,
                                int packed_heads = 1) const;
  // dbias, d_relative_bias and dsinks come from the portable programs.
  Schedule backward(const Program& dq_program, const Program& dk_dv_program);
  // Does the same with other jobs for dq, dk and dv, which `add_products` adds. The schedule has the tile of `program`.
  Schedule backward(const Program& program, const std::function<void(const BackwardTensors&)>& add_products);

  // A family that has other jobs builds its schedule from these.
  [[nodiscard]] Staging& staging() { return staging_; }
  [[nodiscard]] bool lacks_indices() const;  // See kLacksIndices.
  [[nodiscard]] core::Axes tile_grid(Tiled tiled, int block_m, int packed_heads = 1) const;
  // `row_run` says how many sequences and query heads one item touches.
  [[nodiscard]] Job job_with_scores(const Program& program, const core::Axes& grid, const core::Axes& row_run) const;
  [[nodiscard]] Job portable_job(const Program& program, const core::Axes& grid, const core::Axes& row_run) const;
  // Returns a job that reads no scores, but must know which sequences are bad.
  [[nodiscard]] Job job_with_checks(const Program& program, const core::Axes& grid) const;
  // Returns a staged output. In a varlen batch it is first filled, for the rows that lie outside every sequence.
  Tensor result(core::Operand operand, Tiled tiled);
  void add(const Job& job) { jobs_.push_back(job); }
  // Makes a tiled job start its longest tiles first, if the call's masks are lowered for that.
  void add_order(Job& job, Tiled tiled, const Program& program);
  [[nodiscard]] Schedule finish(const Program& program) const { return staging_.around(jobs_, program); }

 private:
  [[nodiscard]] bool is_varlen(Tiled tiled) const;
  [[nodiscard]] double work_per_tile(const Program& program, int result_columns) const;
  [[nodiscard]] Job matrix_job(const Program& program, const core::Axes& grid, const core::Axes& row_run,
                               Tiled tiled) const;
  [[nodiscard]] Job tiled_job(const Program& program, Tiled tiled, int64_t columns, int packed_heads = 1) const;
  void add_row_statistics(const Tensor& lse, const Tensor& d_out);
  void add_row_factors(const Tensor& lse);
  void add_key_gradients(Job job, const Tensor& dk, const Tensor& dv);
  void add_bias_gradient(const Tensor& d_out);
  void add_relative_bias_gradient(const Tensor& d_out);
  void add_sink_gradient();

  const core::Problem& problem_;
  ProgramTraits traits_;
  Staging staging_;
  Tensor q_;
  Tensor k_;
  Tensor v_;
  Tensor mask_;
  Tensor bias_;
  std::vector<Job> jobs_;
};

}  // namespace anyattn::shader
