#pragma once

#include <anyattn/anyattn.h>

#include <anyattn/device.hpp>
#include <anyattn/options.hpp>
#include <cstdint>
#include <memory>
#include <string>

namespace anyattn {

// A Plan is one pass over operands of fixed dtypes, shapes and strides. Threads may share it.
class Plan {
 public:
  Plan(const Device& device, Pass pass, const Options& options, const Operands& operands) {
    const anyattn_options c_options = options.c();
    const anyattn_operands c_operands = operands.c();
    anyattn_plan* handle = nullptr;
    check(anyattn_plan_create(device.c(), static_cast<int32_t>(pass), &c_options, &c_operands, &handle));
    handle_ = {handle, anyattn_plan_destroy};
    info_.size = sizeof info_;
    check(anyattn_plan_get_info(handle, &info_));
  }

  [[nodiscard]] anyattn_plan* c() const { return handle_.get(); }
  [[nodiscard]] std::string kernel() const { return info_.kernel; }
  [[nodiscard]] int block_q() const { return info_.block_q; }
  [[nodiscard]] int block_kv() const { return info_.block_kv; }
  [[nodiscard]] uint64_t workspace_bytes() const { return info_.workspace_bytes; }

  // A run neither allocates device memory nor waits for a GPU. `launch` brings workspace_bytes() of device memory.
  void run(const Operands& operands, const Launch& launch = {}) const {
    const anyattn_operands c_operands = operands.c();
    const anyattn_launch c_launch = launch.c();
    check(anyattn_plan_run(c(), &c_operands, &c_launch));
  }

  // Gives the mean seconds per run over `repeats` runs, by the device's own clock.
  [[nodiscard]] double time(const Operands& operands, const Launch& launch, int repeats) const {
    const anyattn_operands c_operands = operands.c();
    const anyattn_launch c_launch = launch.c();
    double seconds = 0;
    check(anyattn_plan_time(c(), &c_operands, &c_launch, repeats, &seconds));
    return seconds;
  }

 private:
  std::shared_ptr<anyattn_plan> handle_;
  anyattn_plan_info info_{};
};

}  // namespace anyattn
