#include "cpu/key_splits.hpp"

#include <algorithm>
#include <cmath>
#include <memory>

#include "cpu/query_block.hpp"

namespace anyattn::cpu {
namespace {

// With more queries than this, there are blocks enough to divide.
constexpr int kMostRows = 96;

bool could_help(const Setup& setup) {
  const core::Problem& problem = setup.problem;
  if (setup.threads == 1 || problem.kv_len < 2 * KeySplits::kFewestKeys) return false;
  if (problem.has(core::Feature::batch_invariant)) return false;
  if (problem.has(core::Feature::varlen) || problem[Operand::kv_lengths]) return true;
  const double tasks = 1.0 * problem.batch * problem.heads * problem.q_len / setup.block_q;
  return tasks < KeySplits::kPiecesPerThread * setup.threads;
}

}  // namespace

KeySplits::KeySplits(const Setup& setup, Arena& arena)
    : setup_(setup),
      rows_(static_cast<int>(
          std::min<int64_t>({kMostRows, setup.block_q, int64_t{setup.problem.q_len} * setup.problem.group_size()}))),
      capacity_(could_help(setup) ? kPiecesPerThread * setup.threads : 0),
      finished_(arena.array<std::atomic<int>>(capacity_)) {
  Arena one;
  make_softmax(rows_, setup.problem.value_dim, one);
  piece_bytes_ = one.used();
  pieces_ = arena.array<std::byte>(capacity_ * piece_bytes_);
}

void KeySplits::reset() const { std::uninitialized_value_construct_n(finished_, capacity_); }

RunningSoftmax KeySplits::piece(int index) const {
  Arena memory(pieces_ + index * piece_bytes_);
  return make_softmax(rows_, setup_.problem.value_dim, memory);
}

bool KeySplits::completes(Range pieces) const { return ++finished_[pieces.lo] == length_of(pieces); }

void KeySplits::merge(Range pieces, int rows, float unit, const RunningSoftmax& whole) const {
  std::fill_n(whole.maximum, rows, kHidden);
  std::fill_n(whole.sum, rows, 0.0F);
  std::fill(whole.out.data, whole.out.row(rows), 0.0F);
  for (int index = pieces.lo; index < pieces.hi; ++index) {
    const RunningSoftmax part = piece(index);
    for (int row = 0; row < rows; ++row) whole.maximum[row] = std::max(whole.maximum[row], part.maximum[row]);
  }
  for (int index = pieces.lo; index < pieces.hi; ++index) {
    const RunningSoftmax part = piece(index);
    for (int row = 0; row < rows; ++row) {
      const bool saw_keys = part.maximum[row] != kHidden;
      const float decay = saw_keys ? std::exp((part.maximum[row] - whole.maximum[row]) * unit) : 0;
      whole.sum[row] += decay * part.sum[row];  // even a factor of 0 passes on a NaN
      if (saw_keys) setup_.routines.add_scaled(part.out.row(row), decay, whole.out.row(row), whole.value_dim);
    }
  }
}

}  // namespace anyattn::cpu
