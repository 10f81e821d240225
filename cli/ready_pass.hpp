#pragma once

#include <anyattn/device.hpp>
#include <anyattn/options.hpp>
#include <anyattn/plan.hpp>

#include "cli/json.hpp"

namespace anyattn::cli {

// A plan with its workspace.
class ReadyPass {
 public:
  ReadyPass(const Device& device, Pass pass, const Options& options, const Operands& operands)
      : pass_(pass), plan_(device, pass, options, operands), workspace_(device, plan_.workspace_bytes()) {}

  [[nodiscard]] Pass pass() const { return pass_; }
  [[nodiscard]] const Plan& plan() const { return plan_; }

  void run(const Operands& operands) const { plan_.run(operands, launch()); }
  [[nodiscard]] double time(const Operands& operands, int repeats) const {
    return plan_.time(operands, launch(), repeats);
  }

  [[nodiscard]] Json::Object described() const {
    return {{"kernel", plan_.kernel()},
            {"block_q", plan_.block_q()},
            {"block_kv", plan_.block_kv()},
            {"workspace_bytes", plan_.workspace_bytes()}};
  }

 private:
  [[nodiscard]] Launch launch() const { return {.workspace = workspace_.data(), .workspace_bytes = workspace_.size()}; }

  Pass pass_;
  Plan plan_;
  Buffer workspace_;
};

}  // namespace anyattn::cli
