#pragma once

#include <vector>

#include "core/problem.hpp"
#include "shader/job.hpp"

namespace anyattn::shader {

// Lays out the workspace, and gives the kernels each operand in a form that they can use: they load whole quads, and
// find the small operands in one table.
class Staging {
 public:
  Staging(const core::Problem& problem, uint64_t binding_bytes);

  // The operand, or a dense copy if only that brings a head of it within one binding.
  Tensor within_reach(core::Operand operand);
  // Likewise, if it has this dtype and its rows are whole aligned units. Otherwise a copy, padded with zeros.
  Tensor aligned(core::Operand operand, int unit, core::DType dtype);
  // A new tensor in the workspace.
  Tensor take(const char* name, const core::TensorLayout& layout);

  [[nodiscard]] const Table& offsets() const { return offsets_; }
  [[nodiscard]] const Tensor& table() const { return table_; }

  // Puts the copies before and after `jobs`.
  [[nodiscard]] Schedule around(const std::vector<Job>& jobs) const;

 private:
  [[nodiscard]] Tensor as_given(core::Operand operand) const;
  [[nodiscard]] bool is_scattered(const core::TensorLayout& layout) const;
  Tensor copy_of(core::Operand operand, const core::TensorLayout& layout);
  unsigned gather(core::Operand operand);

  const core::Problem& problem_;
  uint64_t binding_bytes_;
  uint64_t bytes_ = 0;
  Table offsets_{};
  Tensor table_;
  std::vector<Job> before_;
  std::vector<Job> after_;
};

}  // namespace anyattn::shader
