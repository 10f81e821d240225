// This plans the backward that takes five products, which kernels/portable/sums.slang describes.
#pragma once

#include <optional>

#include "core/problem.hpp"
#include "shader/planner.hpp"

namespace anyattn::shader {

class Rounds {
 public:
  // Gives nothing for a call that is better served by seven products.
  static std::optional<Rounds> of(const core::Problem& problem, const drivers::Capabilities& device);

  [[nodiscard]] Schedule plan(Planner& planner) const;

 private:
  Rounds(const core::Problem& problem, const drivers::Capabilities& device, int rows_per_round);

  [[nodiscard]] core::Axes extent_of_sums() const;
  void add_jobs(Planner& planner, const BackwardTensors& tensors) const;

  const core::Problem& problem_;
  int64_t parts_;
  int64_t slots_ = 1;
  int64_t count_ = 1;
};

}  // namespace anyattn::shader
