#pragma once

#include <anyattn/device.hpp>
#include <anyattn/options.hpp>
#include <anyattn/plan.hpp>

namespace anyattn::cli {

// Holds a plan together with its workspace.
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

 private:
  [[nodiscard]] Launch launch() const { return {.workspace = workspace_.data(), .workspace_bytes = workspace_.size()}; }

  Pass pass_;
  Plan plan_;
  Buffer workspace_;
};

// nlohmann_json calls this to convert a pass. It is a template so that this header need not include that library.
template <typename BasicJson>
void to_json(BasicJson& json, const ReadyPass& pass) {
  const Plan& plan = pass.plan();
  json = {{"kernel", plan.kernel()},
          {"block_q", plan.block_q()},
          {"block_kv", plan.block_kv()},
          {"workspace_bytes", plan.workspace_bytes()}};
}

}  // namespace anyattn::cli
