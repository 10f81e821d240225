#pragma once

#include <anyattn/anyattn.h>

#include <memory>

#include "core/backend.hpp"

namespace anyattn::core {

// A Plan holds a validated problem with its kernel chosen, and checks each run's operands against it.
class Plan {
 public:
  Plan(std::shared_ptr<Device> device, Pass pass, const anyattn_options& options, const anyattn_operands& operands);
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  [[nodiscard]] const Kernel& kernel() const { return kernel_; }
  [[nodiscard]] const Executable& executable() const { return *executable_; }

  void run(const anyattn_operands& operands, const anyattn_launch& launch) const;

  // Runs likewise, but borrows the workspace from the device when `launch` has too little.
  void run_with_scratch(const anyattn_operands& operands, const anyattn_launch& launch) const;

  // Gives the mean seconds per run.
  [[nodiscard]] double time(const anyattn_operands& operands, const anyattn_launch& launch, int repeats) const;

 private:
  [[nodiscard]] Buffers checked_buffers(const anyattn_operands& operands, const anyattn_launch& launch) const;
  [[nodiscard]] Launch checked_launch(const anyattn_launch& launch) const;

  std::shared_ptr<Device> device_;
  anyattn_operands planned_;  // It serves only for comparison, since the addresses may be stale.
  Problem problem_;
  const Kernel& kernel_;
  std::unique_ptr<Executable> executable_;
};

}  // namespace anyattn::core
