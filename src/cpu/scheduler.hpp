#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "cpu/pool.hpp"

namespace anyattn::cpu {

// A scheduler divides tasks among threads without listing them. Every thread walks through all tasks in the same order,
// and asks its scheduler whether it is to do each one.
class Scheduler {
 public:
  // A dry run claims nothing, and only adds up the costs.
  explicit Scheduler(int threads) : threads_(threads) {}

  // A static schedule cuts the tasks into runs of equal cost, and claims the run with this index.
  Scheduler(int threads, int index, double total_cost) : threads_(threads), index_(index), total_cost_(total_cost) {}

  // A dynamic schedule claims whichever task comes next when this thread is free.
  Scheduler(int threads, std::atomic<int64_t>& tickets) : threads_(threads), tickets_(&tickets) {}

  // Offers the next task, whose cost must be positive. Each task that is claimed begins with a checkpoint.
  bool claims(double cost) {
    if (!owns_next(cost)) return false;
    checkpoint();
    return true;
  }

  // In a dynamic schedule every earlier task is finished or in a running thread's hands, so a task may wait for one. It
  // must pass checkpoints as it waits, because a run that is stopped abandons its tasks.
  [[nodiscard]] bool is_dynamic() const { return tickets_ != nullptr; }
  [[nodiscard]] bool is_static() const { return index_ >= 0; }
  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] double offered_cost() const { return offered_cost_; }

 private:
  bool owns_next(double cost) {
    if (is_dynamic()) {
      if (ticket_ < offered_) ticket_ = tickets_->fetch_add(1, std::memory_order_relaxed);
      return ticket_ == offered_++;
    }
    const double middle = offered_cost_ + cost / 2;
    offered_cost_ += cost;
    return is_static() && std::min(static_cast<int>(middle / total_cost_ * threads_), threads_ - 1) == index_;
  }

  int threads_;
  int index_ = -1;
  double total_cost_ = 0;
  double offered_cost_ = 0;

  std::atomic<int64_t>* tickets_ = nullptr;
  int64_t ticket_ = -1;
  int64_t offered_ = 0;
};

}  // namespace anyattn::cpu
