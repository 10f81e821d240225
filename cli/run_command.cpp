#include <anyattn/attention.hpp>
#include <optional>

#include "cli/command.hpp"
#include "cli/common_flags.hpp"
#include "cli/ready_pass.hpp"
#include "cli/run/destination.hpp"
#include "cli/run/inputs.hpp"
#include "cli/run/roles.hpp"
#include "cli/run/sequences.hpp"
#include "cli/stopwatch.hpp"

namespace anyattn::cli {
namespace {

struct Result {
  const char* name;
  View Operands::* operand;
};

constexpr auto kResults = std::to_array<Result>({
    {"out", &Operands::out},
    {"lse", &Operands::lse},
    {"dq", &Operands::dq},
    {"dk", &Operands::dk},
    {"dv", &Operands::dv},
    {"dbias", &Operands::dbias},
    {"dsinks", &Operands::dsinks},
});

std::string input_help() {
  std::vector<std::string> names;
  names.reserve(kRoles.size());
  for (const Role& role : kRoles) names.emplace_back(role.name);
  return "A .safetensors or .npz file; .npy files of q, k and v in that order; or NAME=FILE.npy. The names are " +
         joined(names);
}

View unplaced_like(const View& view) { return view ? View(nullptr, view.dtype(), view.shape()) : View(); }

std::vector<NamedTensor> allocate_results(const Device& device, Operands& operands) {
  std::vector<NamedTensor> results;
  for (const auto& [name, operand] : kResults) {
    View& view = operands.*operand;
    if (!view) continue;
    results.push_back({name, Tensor(device, view.shape(), view.dtype())});
    view = View(results.back().tensor.c());
  }
  return results;
}

Json timed_run(const Device& device, const ReadyPass& pass, const Operands& operands, Console& console) {
  const Stopwatch stopwatch;
  pass.run(operands);
  device.synchronize();
  const double seconds = stopwatch.seconds();
  console.line(concat(name_of(pass.pass()), " on ", device.name(), ": ", duration_text(seconds), " with kernel ",
                      pass.plan().kernel()));
  Json::Object report = pass.described();
  report.emplace_back("seconds", seconds);
  return report;
}

Json listed(const std::vector<NamedTensor>& results, Console& console) {
  Json::Object tensors;
  for (const auto& [name, tensor] : results) {
    console.line(concat("  ", name, ": ", name_of(tensor.dtype()), ' ', shape_text(tensor.shape())));
    tensors.emplace_back(name, Json::Object{{"dtype", name_of(tensor.dtype())}, {"shape", tensor.shape()}});
  }
  return tensors;
}

class RunCommand final : public Command {
 public:
  std::vector<FlagGroup> flags() override {
    return {{"Files",
             {{"INPUT", "...", arguments_, input_help()},
              {"-o,--output", "OUT", output_, "A .safetensors file for every result, or a .npy file for out alone"},
              {"--dtype", "f32|f16|bf16", dtype_, "Round q, k, v and d_out to this (default: as stored)"},
              {"--out-dtype", "f32|f16|bf16", out_dtype_, "Type of out: f32 or k's (default: q's)"},
              {"--bias-grad", bias_grad_, "Also compute dbias"}}},
            attention_flags(options_),
            device_flags_.flags(options_)};
  }

  Exit run(Console& console) override {
    if (arguments_.empty() || output_.empty()) refuse("usage: anyattn run INPUT... -o OUT (see --help)");
    const Sources sources(arguments_, console);
    const Destination destination(output_, sources.paths());
    const bool backward = wants_backward(sources, destination);
    const Device device = device_flags_.open();
    Inputs inputs = upload_inputs(sources, device, dtype_, console);
    Operands& operands = inputs.operands;
    apply_sequence_tensors(sources, operands, options_);

    // Planning comes before allocating, so that shapes which make no sense cost no memory.
    describe_output(operands, !destination.holds_only_out());
    std::vector<ReadyPass> passes = {{device, Pass::forward, options_, operands}};
    if (backward) {
      describe_gradients(operands);
      passes.emplace_back(device, Pass::backward, options_, operands);
    }
    const std::vector<NamedTensor> results = allocate_results(device, operands);

    Json::Object report = {{"device", device.name()}, {"output", output_}};
    for (size_t index = 0; index < passes.size(); ++index) {
      const std::string name = name_of(passes[index].pass());
      console.progress(index, passes.size(), name);
      report.emplace_back(name, timed_run(device, passes[index], operands, console));
    }
    destination.write(results, console);
    console.line("wrote " + output_);
    report.emplace_back("tensors", listed(results, console));
    console.document(report);
    return Exit::success;
  }

 private:
  [[nodiscard]] bool wants_backward(const Sources& sources, const Destination& destination) const {
    if (bias_grad_ && sources.find("bias") == nullptr) refuse("--bias-grad needs a tensor named bias");
    if (sources.find("d_out") != nullptr) {
      if (destination.holds_only_out()) refuse(output_, ": a .npy file has no room for gradients; use .safetensors");
      return true;
    }
    if (bias_grad_) refuse("--bias-grad needs a tensor named d_out");
    if (sources.find("d_lse") != nullptr) refuse("d_lse needs a tensor named d_out, which may be zeros");
    return false;
  }

  void describe_output(Operands& operands, bool with_lse) const {
    Shape shape = operands.q.shape();
    if (!shape.empty() && operands.v.rank() > 0) shape.back() = operands.v.shape().back();
    operands.out = View(nullptr, out_dtype_.value_or(operands.q.dtype()), shape);
    if (with_lse) operands.lse = View(nullptr, DType::f32, lse_shape(operands.q, options_.layout));
  }

  void describe_gradients(Operands& operands) const {
    operands.dq = unplaced_like(operands.q);
    operands.dk = unplaced_like(operands.k);
    operands.dv = unplaced_like(operands.v);
    operands.dsinks = unplaced_like(operands.sinks);
    if (bias_grad_) operands.dbias = unplaced_like(operands.bias);
  }

  std::vector<std::string> arguments_;
  std::string output_;
  std::optional<DType> dtype_, out_dtype_;
  bool bias_grad_ = false;
  Options options_;
  DeviceFlags device_flags_;
};

}  // namespace

std::unique_ptr<Command> run_command() { return std::make_unique<RunCommand>(); }

}  // namespace anyattn::cli
