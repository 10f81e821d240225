// These jobs lower a call's masks and bias to the tile mask that Masks in params.h describes.
#pragma once

#include <optional>
#include <vector>

#include "core/problem.hpp"
#include "shader/staging.hpp"

namespace anyattn::shader {

// Without a tile mask, every tile counts as partial.
Lowering lowering_for(const core::Problem& problem, drivers::Kind kind, bool is_split_kv);

struct TileMaskShape {
  explicit TileMaskShape(const core::Problem& problem);

  [[nodiscard]] core::Axes words_by_rows() const;
  [[nodiscard]] core::Axes words_by_keys() const;
  // Gives the room for an order of the tiles along an axis of this length.
  [[nodiscard]] core::Axes order(int length) const;

  core::Axes tiles;
  core::Axes dense_tiles;  // It is 1 along an axis on which neither the dense mask nor the bias varies.
  int log2_rows;
  int log2_keys;
};

// Returns the jobs that write Masks::by_rows, if the staging has that. `mask` and `bias` may be absent.
std::vector<Job> jobs_that_lower(const core::Problem& problem, const Staging& staging, const Tensor& mask,
                                 const Tensor& bias);

// Returns the job that writes Masks::by_keys. A barrier must lie between it and those above.
Job job_that_transposes(const core::Problem& problem, const Staging& staging);

// Makes a tiled job start its longest tiles first, where it can, and returns the job that must first order them.
std::optional<Job> job_that_orders(const core::Problem& problem, const Staging& staging, Job& tiled_job, Tiled tiled,
                                   int block_m);

}  // namespace anyattn::shader
