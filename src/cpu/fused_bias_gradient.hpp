#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "core/rounding.hpp"
#include "cpu/arena.hpp"
#include "cpu/call.hpp"

namespace anyattn::cpu {

// Where the bias broadcasts along the batch alone, the main sweep can add each dS to dbias, which saves two GEMMs of
// seven. A task is then one KV head of a chunk of the batch, and has sums of its own. The thread that finishes a head's
// last chunk adds those up in their order, so timing changes no bit.
class FusedBiasGradient {
 public:
  FusedBiasGradient(const Call& call, Arena& arena) : call_(call), chunks_(count_chunks(call)) {
    if (chunks_ == 0) return;
    sums_ = call[Operand::dbias];
    if (chunks_ == 1 && holds_own_sums(call)) return;
    core::Axes extent = call.problem[Operand::dbias].extent;
    extent.batch = chunks_;
    const core::TensorLayout layout = core::dense_layout(DType::f32, extent);
    sums_ = Tensor(layout, arena.array<std::byte>(layout.element_count() * sizeof(float)));
    finished_ = arena.array<std::atomic<int>>(call.problem.kv_heads);
  }

  // This must be called before any thread begins.
  void reset() const {
    std::uninitialized_value_construct_n(finished_, finished_ == nullptr ? 0 : call_.problem.kv_heads);
  }

  // There are none where dbias needs a sweep of its own.
  [[nodiscard]] int chunks() const { return chunks_; }

  [[nodiscard]] Range sequences_of(int chunk) const {
    const auto first_of = [&](int64_t index) { return static_cast<int>(index * call_.problem.batch / chunks_); };
    return {first_of(chunk), first_of(chunk + 1)};
  }

  // Gives the chunk's sums, which every batch index reaches, with the part of this KV head zeroed.
  [[nodiscard]] Tensor begin(int chunk, int kv_head) const {
    const Range heads = heads_of(kv_head);
    for (int head = heads.lo; head < heads.hi; ++head) fill_with_zeros(sums_.rows(chunk, head, 0, call_.problem.q_len));
    Tensor sums = sums_;
    sums.data = sums_.at(chunk);
    sums.stride.batch = 0;
    return sums;
  }

  // Counts one of the head's chunks as finished, and writes its dbias after the last.
  void finish(int kv_head) const {
    if (finished_ == nullptr || ++finished_[kv_head] < chunks_) return;
    const Range heads = heads_of(kv_head);
    const int rows = call_.problem.q_len;
    for (int head = heads.lo; head < heads.hi; ++head) {
      auto* const total = sums_.at<float>(0, head);
      for (int chunk = 1; chunk < chunks_; ++chunk)
        call_.routines.add_scaled(sums_.at<float>(chunk, head), 1, total, rows * sums_.columns);
      call_.routines.store({total, sums_.columns}, kUnscaled, call_[Operand::dbias].rows(0, head, 0, rows));
    }
  }

 private:
  static constexpr int kTasksPerThread = 4;
  static constexpr int64_t kMostSums = int64_t{4} << 20U;
  // The separate sweep adds 40% to the work, but divides evenly among the threads.
  static constexpr double kMostImbalance = 1.4;

  static bool holds_own_sums(const Call& call) {
    const core::TensorLayout& dbias = call.problem[Operand::dbias];
    return dbias.dtype == DType::f32 && dbias.stride.column == 1;
  }

  static int count_chunks(const Call& call) {
    const core::Problem& problem = call.problem;
    const core::TensorLayout& dbias = problem[Operand::dbias];
    const core::Axes& extent = dbias.extent;
    if (!dbias || dbias.element_count() == 0 || problem.batch == 0) return 0;
    if (extent.batch != 1 || extent.head != problem.heads || extent.row != problem.q_len ||
        extent.column != problem.kv_len)
      return 0;
    // The sums take no more elements than q, so the workspace stays linear in the lengths.
    const int64_t room = std::min(problem[Operand::q].element_count(), kMostSums) / dbias.element_count();
    const int64_t most = std::min<int64_t>(std::max<int64_t>(room, holds_own_sums(call) ? 1 : 0), problem.batch);
    const int wanted = call.threads == 1 ? 1 : divide_up(kTasksPerThread * call.threads, problem.kv_heads);
    const int64_t chunks = std::min<int64_t>(wanted, most);
    if (chunks == 0) return 0;
    const int64_t busiest = divide_up(chunks * problem.kv_heads, call.threads) * divide_up(problem.batch, chunks);
    const double even_load = 1.0 * problem.batch * problem.kv_heads / call.threads;
    return static_cast<double>(busiest) <= kMostImbalance * even_load ? static_cast<int>(chunks) : 0;
  }

  [[nodiscard]] Range heads_of(int kv_head) const {
    return block_of(kv_head, call_.problem.group_size(), call_.problem.heads);
  }

  const Call& call_;
  int chunks_;
  Tensor sums_;                           // It has a batch index for each chunk, and may be dbias itself.
  std::atomic<int>* finished_ = nullptr;  // Each KV head has a count, unless the sums are dbias itself.
};

}  // namespace anyattn::cpu
