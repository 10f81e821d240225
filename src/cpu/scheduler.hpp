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

  // A dynamic schedule claims whichever task comes next when this thread is free, or `grain` of them in a row.
  Scheduler(int threads, std::atomic<int64_t>& tickets, int grain = 1)
      : threads_(threads), tickets_(&tickets), grain_(grain) {}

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
  // Tells whether the task that is offered next is known to be this thread's.
  [[nodiscard]] bool holds_next() const { return threads_ == 1 || offered_ < ticket_end_; }
  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] double offered_cost() const { return offered_cost_; }

 private:
  bool owns_next(double cost) {
    if (is_dynamic()) {
      if (ticket_end_ <= offered_) ticket_end_ = tickets_->fetch_add(grain_, std::memory_order_relaxed) + grain_;
      return offered_++ >= ticket_end_ - grain_;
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
  int grain_ = 1;
  int64_t ticket_end_ = 0;
  int64_t offered_ = 0;
};

}  // namespace anyattn::cpu
