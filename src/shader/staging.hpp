#pragma once

#include <vector>

#include "core/problem.hpp"
#include "shader/job.hpp"

namespace anyattn::shader {

// This says how a mixed batch is divided; see Attention::short_rows. It is all 0 for any other call.
struct Mixing {
  int short_rows = 0;
  int long_tile_rows = 0;
};

// This says whether a call has a tile mask, and whether it also orders its groups by that.
enum class Lowering : uint8_t { none, tile_mask, ordered };

// This is the axis that is cut into one tile for each group.
enum class Tiled : uint8_t { rows, keys };

// Staging lays out the workspace, and gives the kernels each operand in a form that they can use: they load whole
// vec4s, and find the small operands, with the results of checking them, in one table.
class Staging {
 public:
  Staging(const core::Problem& problem, uint64_t binding_bytes, Mixing mixing, Lowering lowering);

  // Returns the operand, or a dense copy if only that brings a head of it within one binding.
  Tensor within_reach(core::Operand operand);
  // Does the same if the operand has this dtype and its rows are whole aligned units. Otherwise it returns a copy that
  // is padded with zeros.
  Tensor aligned(core::Operand operand, int unit, core::DType dtype);
  [[nodiscard]] Tensor as_given(core::Operand operand) const;
  // Returns a new tensor in the workspace.
  Tensor take(std::string_view name, const core::TensorLayout& layout);

  // Tells whether the call has lengths or offsets, which may be bad.
  [[nodiscard]] bool has_indices() const { return offsets_.given_operands != 0 || offsets_.bad_offsets != kAbsent; }
  // Returns a job that has the table and the problem's sizes and options.
  [[nodiscard]] Job job_with_table(const Program& program, const core::Axes& grid) const;
  // Returns the part of the table that Table::row_factors names, which may be absent.
  [[nodiscard]] const Tensor& row_factors() const { return row_factors_; }

  [[nodiscard]] const Masks& masks() const { return masks_; }
  // Returns the room for a Masks::order, which may have no columns.
  [[nodiscard]] const View& order(Tiled tiled) const { return tiled == Tiled::rows ? row_order_ : key_order_; }

  // Puts the copies before and after `jobs`. The schedule has the tile of `program`.
  [[nodiscard]] Schedule around(const std::vector<Job>& jobs, const Program& program) const;

 private:
  [[nodiscard]] bool is_scattered(const core::TensorLayout& layout) const;
  Tensor copy_of(core::Operand operand, const core::TensorLayout& layout);
  unsigned take_words(int64_t count);
  unsigned reserve(core::Operand operand);
  unsigned gather(core::Operand operand);
  unsigned gather_scales(core::Operand operand);
  View gather_unexpanded(core::Operand operand);
  View take_view(const core::Axes& extent);
  unsigned cleared_words(int64_t count);
  void copy_to_table(const Tensor& operand, uint64_t word_offset);
  void lay_out_table(Lowering lowering);
  void lay_out_masks(Lowering lowering);
  void check_offsets();
  void check_pages();

  const core::Problem& problem_;
  uint64_t binding_bytes_;
  Mixing mixing_;
  uint64_t bytes_ = 0;
  Table offsets_{};
  Masks masks_{};
  View row_order_{};
  View key_order_{};
  Tensor table_;
  Tensor row_factors_;
  std::vector<Job> before_;
  std::vector<Job> after_;
};

}  // namespace anyattn::shader
