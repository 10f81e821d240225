#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "cpu/pool.hpp"

namespace anyattn::cpu {

// Divides tasks among threads without listing them. Every thread walks through all tasks in the same order, and asks
// of each whether it is its own.
class Share {
 public:
  // Takes nothing, and only adds up the costs.
  explicit Share(int threads) : threads_(threads) {}

  // The `index`th of equally costly runs of tasks.
  Share(int threads, int index, double total_cost) : threads_(threads), index_(index), total_cost_(total_cost) {}

  // Whichever task comes next when this thread is free.
  Share(int threads, std::atomic<int64_t>& tickets) : threads_(threads), tickets_(&tickets) {}

  // `cost` is positive. Each task that is taken begins with a checkpoint.
  bool takes(double cost) {
    if (!owns_next(cost)) return false;
    checkpoint();
    return true;
  }

  // With tickets, every earlier task is finished or in a running thread's hands, so a task may wait for one. It must
  // pass checkpoints as it waits, because a run that is stopped abandons its tasks.
  [[nodiscard]] bool may_wait() const { return tickets_ != nullptr; }
  [[nodiscard]] bool is_survey() const { return tickets_ == nullptr && index_ < 0; }
  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] double offered_cost() const { return offered_cost_; }

 private:
  bool owns_next(double cost) {
    if (tickets_ != nullptr) {
      if (ticket_ < offered_) ticket_ = tickets_->fetch_add(1, std::memory_order_relaxed);
      return ticket_ == offered_++;
    }
    const double middle = offered_cost_ + cost / 2;
    offered_cost_ += cost;
    return index_ >= 0 && std::min(static_cast<int>(middle / total_cost_ * threads_), threads_ - 1) == index_;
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
