// This file plans split-KV forward, for the decode family and for the short sequences of a mixed batch. The tiled
// programs share its second half.
#pragma once

#include "core/problem.hpp"
#include "shader/planner.hpp"

namespace anyattn::shader {

// Split-KV takes a sequence of at most this many queries, unless it has key_indices.
inline constexpr int kMostDecodeQueries = 16;

// Where lengths may differ, a long sequence is split at least this finely, so that it does not hold up the short ones.
inline constexpr int64_t kLongestSplit = 1024;
inline constexpr int64_t kMostSplits = 256;

// Gives the device's count, or a guess from its kind where the API does not say.
int64_t compute_units_of(const drivers::Capabilities& device);

// Gives the number of lanes that merge the partial results of one vec4.
int combine_lanes(int64_t splits);

// Returns the workspace for the partial results of the rows of `extent`.
Tensor take_partials(Planner& planner, const Decode& splits, core::Axes extent);

// Returns the job that merges partial results into out and lse.
Job combine_job(const core::Problem& problem, const Planner& planner, const Decode& splits, const Tensor& partials,
                const Tensor& lse, const Tensor& out);

// Gives a bound on the keys of the average sequence. It is far below expected_kv_len for varlen keys without a hint.
int64_t mean_keys(const core::Problem& problem);

// SplitKv plans the decode programs.
class SplitKv {
 public:
  // `short_rows` is as in Attention.
  SplitKv(const core::Problem& problem, const drivers::Capabilities& device, int short_rows = 0);

  [[nodiscard]] const Program& program() const { return program_; }
  // The planner's traits must have at least this alignment.
  [[nodiscard]] int alignment() const;

  // Adds the first half's jobs, and returns their partial results. In a mixed batch they overlap the job before them.
  Tensor add_splits(Planner& planner, const Tensor& out) const;
  void add_combine(Planner& planner, const Tensor& partials, const Tensor& lse, const Tensor& out) const;

 private:
  [[nodiscard]] bool lists_keys() const { return problem_.has(core::Feature::key_indices); }
  [[nodiscard]] int64_t packed_rows() const;
  [[nodiscard]] int64_t expected_keys() const;
  [[nodiscard]] int items_per_kv_head() const;
  [[nodiscard]] Decode splits_on(const drivers::Capabilities& device) const;
  [[nodiscard]] core::Axes grid_of_splits(const Planner& planner) const;
  [[nodiscard]] Job splits_job(const Planner& planner, const Tensor& partials, const Tensor& lists) const;
  void specialise(Job& job) const;

  const core::Problem& problem_;
  int short_rows_;
  const Program& program_;
  Decode decode_;
};

}  // namespace anyattn::shader
