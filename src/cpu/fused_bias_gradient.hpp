#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "core/rounding.hpp"
#include "cpu/arena.hpp"
#include "cpu/call.hpp"

namespace anyattn::cpu {

// Where the bias broadcasts along the batch alone, the main sweep can add each dS to dbias, which saves two GEMMs of
// seven. A task is then one KV head of a chunk of the batch, and has sums of its own. Where those tasks are too few,
// each block of keys is one. The thread that finishes a head's last task adds up the chunks in their order, so timing
// changes no bit.
class FusedBiasGradient {
 public:
  FusedBiasGradient(const Call& call, Arena& arena) : call_(call) {
    choose_tasks();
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

  // The keys are in one part, or in one for each block.
  [[nodiscard]] int key_parts() const { return key_parts_; }

  [[nodiscard]] Range sequences_of(int chunk) const {
    const auto first_of = [&](int64_t index) { return static_cast<int>(index * call_.problem.batch / chunks_); };
    return {first_of(chunk), first_of(chunk + 1)};
  }

  // Gives the chunk's sums, which every batch index reaches, with this task's part of them zeroed.
  [[nodiscard]] Tensor begin(int chunk, int kv_head, int key_part) const {
    const core::Problem& problem = call_.problem;
    const Range heads = heads_of(kv_head);
    const Range keys = block_of(key_part, key_parts_ == 1 ? problem.kv_len : call_.block_kv, problem.kv_len);
    for (int head = heads.lo; head < heads.hi; ++head)
      fill_with_zeros(
          sums_.rows(chunk, head, 0, problem.q_len).transposed().slice(keys.lo, length_of(keys)).transposed());
    Tensor sums = sums_;
    sums.data = sums_.at(chunk);
    sums.stride.batch = 0;
    return sums;
  }

  // Counts one of the head's tasks as finished, and writes its dbias after the last.
  void finish(int kv_head) const {
    if (finished_ == nullptr || ++finished_[kv_head] < chunks_ * key_parts_) return;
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
  // The separate sweep adds 40% to the work, but divides evenly among the threads.
  static constexpr double kMostImbalance = 1.4;
  // Blocks in a wavefront wait for one another, so they must improve the balance by this factor.
  static constexpr double kWavefrontCost = 1.1;

  static bool holds_own_sums(const Call& call) {
    const core::TensorLayout& dbias = call.problem[Operand::dbias];
    return dbias.dtype == DType::f32 && dbias.stride.column == 1;
  }

  // Gives the busiest thread's share of the work, where 1 is an even one.
  [[nodiscard]] double imbalance(int64_t chunks, int key_parts) const {
    const core::Problem& problem = call_.problem;
    const int64_t rounds = divide_up(chunks * problem.kv_heads * key_parts, call_.threads);
    return static_cast<double>(rounds * divide_up(problem.batch, chunks)) * call_.threads / key_parts / problem.batch /
           problem.kv_heads;
  }

  void choose_tasks() {
    const core::Problem& problem = call_.problem;
    const core::TensorLayout& dbias = problem[Operand::dbias];
    const core::Axes& extent = dbias.extent;
    if (!dbias || dbias.element_count() == 0 || problem.batch == 0) return;
    if (extent.batch != 1 || extent.head != problem.heads || extent.row != problem.q_len ||
        extent.column != problem.kv_len)
      return;
    const int64_t room = room_for_dbias_sums(problem);
    const int wanted = call_.threads == 1 ? 1 : divide_up(kTasksPerThread * call_.threads, problem.kv_heads);
    const auto most =
        std::min<int64_t>({std::max<int64_t>(room, holds_own_sums(call_) ? 1 : 0), problem.batch, wanted});
    if (most == 0) return;
    // One chunk fewer may save a last round of tasks in which most threads idle.
    const int64_t chunks = most > 1 && imbalance(most - 1, 1) < imbalance(most, 1) ? most - 1 : most;
    const int blocks = divide_up(problem.kv_len, call_.block_kv);
    if (imbalance(chunks, blocks) * kWavefrontCost < imbalance(chunks, 1)) key_parts_ = blocks;
    if (imbalance(chunks, key_parts_) <= kMostImbalance) chunks_ = static_cast<int>(chunks);
  }

  [[nodiscard]] Range heads_of(int kv_head) const {
    return block_of(kv_head, call_.problem.group_size(), call_.problem.heads);
  }

  const Call& call_;
  int chunks_ = 0;
  int key_parts_ = 1;
  Tensor sums_;                           // It has a batch index for each chunk, and may be dbias itself.
  std::atomic<int>* finished_ = nullptr;  // Each KV head has a count, unless the sums are dbias itself.
};

}  // namespace anyattn::cpu
