#include "cpu/relative_bias_gradient.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "cpu/relative_bias.hpp"

namespace anyattn::cpu {
namespace {

template <class Value>
void add_each(const Value* values, int count, double* sums) {
  std::transform(values, values + count, sums, sums, std::plus());
}

// Counts the rows of q or k that belong to the sequences before `batch_index`, given where its own begin.
int64_t rows_before(const core::TensorLayout& layout, bool is_packed, int batch_index, int64_t first) {
  return is_packed ? first : batch_index * layout.extent.row;
}

int64_t rows_and_keys_before(const core::Problem& problem, int batch_index, int first_row, int first_key) {
  return rows_before(problem[Operand::q], problem.has(Feature::varlen), batch_index, first_row) +
         rows_before(problem[Operand::k], static_cast<bool>(problem[Operand::cu_seqlens_k]), batch_index, first_key);
}

}  // namespace

// A sequence has fewer diagonals than rows and keys, so the sums stay linear in the lengths whatever the radius.
SequenceDiagonalSums::SequenceDiagonalSums(const Call& call, Arena& arena)
    : call_(call),
      wanted_(call[Operand::d_relative_bias] && call.problem.batch > 0 && call.problem.q_len > 0),
      columns_(2 * call.problem.relative_radius + 1) {
  if (!wanted_) return;
  const core::Problem& problem = call.problem;
  per_head_ = std::min(int64_t{problem.batch} * columns_,
                       rows_and_keys_before(problem, problem.batch, problem.q_len, problem.kv_len));
  sums_ = arena.array<double>(per_head_ * problem.heads);
  totals_ = arena.array<double>(int64_t{columns_} * problem.heads);
}

Range SequenceDiagonalSums::columns_of(const Sequence& sequence) const {
  const rules::Band& band = sequence.band;
  if (band.rows == 0 || band.keys == 0) return {};
  return relative_columns(call_.problem.relative_radius, band, {0, band.rows}, {0, band.keys});
}

double* SequenceDiagonalSums::sums_of(const Sequence& sequence, int head) const {
  const int index = sequence.batch_index;
  const int64_t first = per_head_ == int64_t{call_.problem.batch} * columns_
                            ? int64_t{index} * columns_
                            : rows_and_keys_before(call_.problem, index, sequence.rows.lo, sequence.keys.lo);
  return sums_ + head * per_head_ + first;
}

void SequenceDiagonalSums::reset(int head) const { std::fill_n(sums_ + head * per_head_, per_head_, 0.0); }

void SequenceDiagonalSums::add(const Sequence& sequence, int head, Range columns, const double* values) const {
  add_each(values, length_of(columns), sums_of(sequence, head) + (columns.lo - columns_of(sequence).lo));
}

void SequenceDiagonalSums::finish(int head) const {
  double* const totals = totals_ + int64_t{head} * columns_;
  std::fill_n(totals, columns_, 0.0);
  call_.for_each_sequence([&](const Sequence& sequence) {
    const Range columns = columns_of(sequence);
    if (!is_empty(columns)) add_each(sums_of(sequence, head), length_of(columns), totals + columns.lo);
  });
  for (int column = 0; column < columns_; ++column)
    *call_[Operand::d_relative_bias].at<float>(0, head, 0, column) = static_cast<float>(totals[column]);
}

BlockDiagonalSums::BlockDiagonalSums(const Call& call, Arena& arena) : call_(call) {
  if (!call[Operand::d_relative_bias]) return;
  const core::Problem& problem = call.problem;
  const int most = std::min(2 * problem.relative_radius + 1, problem.q_len + call.block_kv);
  sums_ = arena.array<double>(int64_t{most} * problem.group_size());
  line_ = arena.array<float>(call.block_q + call.block_kv);
}

void BlockDiagonalSums::begin(const GqaGroup& group, QueryRange queries, Range block) {
  columns_ = {};
  if (queries.size() <= 0) return;
  columns_ = relative_columns(call_.problem.relative_radius, group.sequence.band, group.rows_of(queries), block);
  std::fill(sums_, sums_of(group, group.first_head + group.heads), 0.0);
}

void BlockDiagonalSums::add(const TileInfo& tile, Tile ds) const {
  const GqaGroup& group = tile.group;
  group.for_each_head(tile.strip, [&](int head, Range rows, int first) {
    const Diagonals diagonals(call_.problem.relative_radius, group.sequence.band, rows, tile.keys);
    const auto [inner_lo, inner_hi] = diagonals.inner;
    // Where all diagonals meet in one sum, the rows need not be shifted.
    const bool shifts = !diagonals.is_constant();
    const int count = shifts ? diagonals.count : diagonals.width;
    std::fill_n(line_, count, 0.0F);
    call_.routines.add_tile({ds.row(first), ds.stride * group.heads},
                            shifts ? diagonals.as_tile(line_) : Tile{line_, 0}.matrix(diagonals.height, count));
    double* const sums = sums_of(group, head) + (diagonals.columns.lo - columns_.lo);
    sums[0] += std::reduce(line_, line_ + inner_lo, 0.0);
    add_each(line_ + inner_lo, inner_hi - inner_lo, sums);
    sums[inner_hi - inner_lo - 1] += std::reduce(line_ + inner_hi, line_ + count, 0.0);
  });
}

void BlockDiagonalSums::add_to(const SequenceDiagonalSums& sums, const GqaGroup& group) const {
  for (int head = group.first_head; !is_empty(columns_) && head < group.first_head + group.heads; ++head)
    sums.add(group.sequence, head, columns_, sums_of(group, head));
}

}  // namespace anyattn::cpu
