#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "cpu/arena.hpp"
#include "cpu/call.hpp"
#include "rules/softmax.h"

namespace anyattn::cpu {

// Split-KV divides the keys of a long task with few queries among threads. This holds each split's softmax in the
// shared workspace. The thread that finishes a task's last split merges them in their order, so nothing waits and
// timing changes no bit.
class SplitKv {
 public:
  // A split costs at least 1 / kSplitsPerThread of a thread's even load, which bounds the number of splits.
  static constexpr int kSplitsPerThread = 4;
  static constexpr int kFewestKeys = 256;

  SplitKv(const Config& config, Arena& arena)
      : config_(config),
        rows_(static_cast<int>(std::min<int64_t>(
            {kMostRows, config.block_q, int64_t{config.problem.q_len} * config.problem.group_size()}))),
        capacity_(could_help(config) ? kSplitsPerThread * config.threads : 0),
        finished_(arena.array<std::atomic<int>>(capacity_)) {
    Arena one;
    one.softmax(rows_, config.problem);
    split_bytes_ = one.used();
    splits_ = arena.array<std::byte>(capacity_ * split_bytes_);
  }

  // These are called before any thread begins, and after all have ended.
  void reset() const { std::uninitialized_value_construct_n(finished_, capacity_); }
  static void finish() {}

  // The capacity is 0 where splitting could not help.
  [[nodiscard]] int capacity() const { return capacity_; }
  [[nodiscard]] int most_rows() const { return rows_; }

  [[nodiscard]] OnlineSoftmax softmax_of(int split) const {
    return Arena(splits_ + split * split_bytes_).softmax(rows_, config_.problem);
  }

  // Counts one of `splits` as finished, and says whether it was the last.
  [[nodiscard]] bool completes(Range splits) const { return ++finished_[splits.lo] == length_of(splits); }

  // Each row's greatest max is found first, and subtracted before the scale is applied, so that a large max is not
  // rounded. The merged state then has a max of 0 throughout, and its O never needs rescaling.
  void merge(Range splits, int rows, float softmax_scale, const OnlineSoftmax& whole) const {
    std::fill_n(whole.max, rows, kHidden);
    std::fill_n(whole.sum, rows, 0.0F);
    std::fill(whole.o.data, whole.o.row(rows), 0.0F);
    for (int split = splits.lo; split < splits.hi; ++split) {
      const OnlineSoftmax part = softmax_of(split);
      for (int row = 0; row < rows; ++row) whole.max[row] = std::max(whole.max[row], part.max[row]);
    }
    for (int split = splits.lo; split < splits.hi; ++split) {
      const OnlineSoftmax part = softmax_of(split);
      for (int row = 0; row < rows; ++row) {
        // A row of NaN scores may have a max of kHidden too, so its sum is always merged.
        const bool saw_keys = part.max[row] != kHidden;
        const float relative_max = saw_keys ? (part.max[row] - whole.max[row]) * softmax_scale : kHidden;
        const rules::SoftmaxMerge merged = rules::merge_softmax({0, whole.sum[row]}, {relative_max, part.sum[row]});
        whole.sum[row] = merged.state.sum;
        if (saw_keys) config_.routines.add_scaled(part.o.row(row), merged.b_factor, whole.o.row(row), whole.value_dim);
      }
    }
  }

 private:
  // With more queries than this, there are blocks enough to divide.
  static constexpr int kMostRows = 96;

  static bool could_help(const Config& config) {
    const core::Problem& problem = config.problem;
    if (config.threads == 1 || problem.kv_len < 2 * kFewestKeys) return false;
    if (problem.has(Feature::batch_invariant)) return false;
    if (problem.has(Feature::varlen) || problem.may_have_uneven_keys()) return true;
    const double tasks = 1.0 * problem.batch * problem.heads * problem.q_len / config.block_q;
    return tasks < kSplitsPerThread * config.threads;
  }

  const Config& config_;
  int rows_;
  int capacity_;
  std::atomic<int>* finished_;  // A task's count lies at the index of its first split.
  uint64_t split_bytes_ = 0;
  std::byte* splits_ = nullptr;
};

}  // namespace anyattn::cpu
