#include "cpu/key_reader.hpp"

#include <algorithm>

#include "rules/paging.h"

namespace anyattn::cpu {

namespace {

bool may_gather(const core::Problem& problem) {
  return problem.has(core::Feature::paged) || problem.window_left != rules::kUnbounded;
}

// How many of the first keys the window hides from the whole sequence.
int count_unused(const HeadGroup& group, Range keys) {
  return length_of(overlap(keys, {0, rules::first_key_in_use(group.sequence.band)}));
}

}  // namespace

KeyReader::KeyReader(const Setup& setup, Operand operand, Arena& arena)
    : problem_(setup.problem),
      operand_(operand),
      columns_(static_cast<int>(problem_[operand].extent.column)),
      rows_(arena.array<const std::byte*>(setup.block_kv + kRowsAhead)),
      gathered_(arena.array<std::byte>(
          may_gather(problem_) ? setup.block_kv * columns_ * core::size_of(problem_.compute_type) : 0)) {}

Matrix KeyReader::first_run(const Call& call, const HeadGroup& group, Range keys) const {
  const Tensor& table = call[Operand::page_table];
  if (!table) return group.key_rows(call[operand_], keys);
  const rules::PageRow place = rules::page_row(keys.lo, problem_.page_size);
  const int page = rules::listed_page(*table.at<int32_t>(group.sequence.entry, 0, place.page), problem_.page_count);
  return call[operand_].rows(page, group.kv_head, place.row, std::min(length_of(keys), problem_.page_size - place.row));
}

Matrix KeyReader::matrix(const Call& call, const HeadGroup& group, Range keys) const {
  const Matrix together{gathered_, problem_.compute_type, length_of(keys), columns_, columns_, 1};
  const int unused = count_unused(group, keys);
  if (unused > 0) fill_with_zeros(together.slice(0, unused));
  for (int key = keys.lo + unused; key < keys.hi;) {
    const Matrix run = first_run(call, group, {key, keys.hi});
    if (run.rows == together.rows) return run;
    copy_elements(run, together.slice(key - keys.lo, run.rows));
    key += run.rows;
  }
  return together;
}

RowList KeyReader::list(const Call& call, const HeadGroup& group, Range keys) const {
  const int unused = count_unused(group, keys);
  const std::byte** next = rows_ + unused;
  for (int key = keys.lo + unused; key < keys.hi;) {
    const Matrix run = first_run(call, group, {key, keys.hi});
    const int64_t stride = run.row_stride * core::size_of(run.dtype);
    for (int row = 0; row < run.rows; ++row) *next++ = run.data + row * stride;
    key += run.rows;
  }
  std::fill_n(rows_, unused, rows_[unused]);
  std::fill_n(next, kRowsAhead, next[-1]);
  return {rows_, length_of(keys), columns_, problem_.compute_type};
}

void KeyReader::expect(const Call& call, const HeadGroup& group, Range keys, Lookahead& lookahead) const {
  // Half of the room is left for the other of k and v.
  for (int runs = 0; runs < Lookahead::kCapacity / 2 && !is_empty(keys); ++runs) {
    const Matrix run = first_run(call, group, keys);
    lookahead.add(run);
    keys.lo += run.rows;
  }
}

}  // namespace anyattn::cpu
