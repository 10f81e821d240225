#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/commands.hpp"
#include "cli/ready_pass.hpp"
#include "cli/run/destination.hpp"
#include "cli/run/inputs.hpp"
#include "cli/run/results.hpp"
#include "cli/run/roles.hpp"
#include "cli/run/sequences.hpp"
#include "cli/stopwatch.hpp"

namespace anyattn::cli {
namespace {

// Collects what was done, in the two forms that it can be printed in.
struct Report {
  std::vector<std::string> lines;
  Json document;

  void add_inputs(const Sources& sources) {
    for (const Role& role : kRoles) {
      const Sources::Source* source = sources.find(role.operand);
      if (source == nullptr) continue;
      const Entry& entry = source->entry;
      document["inputs"][role.name()] = {{"file", entry.path},
                                         {"tensor", entry.member.empty() ? Json() : Json(entry.member)}};
    }
    document["ignored"] = sources.ignored();
  }

  void add_pass(const Device& device, const ReadyPass& pass, double seconds) {
    lines.push_back(fmt::format("{} on {}: {} with kernel {}", name_of(pass.pass()), device.name(),
                                duration_text(seconds), pass.plan().kernel()));
    Json& described = document[name_of(pass.pass())] = pass;
    described["seconds"] = seconds;
  }

  void add_results(const std::string& path, const std::vector<NamedTensor>& results) {
    lines.push_back("wrote " + path);
    for (const auto& [name, tensor] : results) {
      lines.push_back(fmt::format("  {}: {} {}", name, name_of(tensor.dtype()), shape_text(tensor.shape())));
      document["tensors"][name] = {{"dtype", name_of(tensor.dtype())}, {"shape", tensor.shape()}};
    }
  }
};

bool wants_backward(const RunFlags& flags, const Sources& sources, const Destination& destination) {
  if (flags.bias_grad && sources.find(Operand::bias) == nullptr) refuse("--bias-grad needs a tensor named bias");
  if (sources.find(Operand::d_out) != nullptr) {
    if (destination.holds_only_out())
      refuse("{}: a .npy file has no room for gradients; use .safetensors or .npz", flags.output);
    return true;
  }
  if (flags.bias_grad) refuse("--bias-grad needs a tensor named d_out");
  if (sources.find(Operand::d_lse) != nullptr) refuse("d_lse needs a tensor named d_out, which may be zeros");
  return false;
}

}  // namespace

Exit run_command(const RunFlags& flags, Console& console) {
  if (flags.inputs.arguments.empty() || flags.output.empty()) refuse("usage: anyattn run INPUT... -o OUT (see --help)");
  const Sources sources(flags.inputs, flags.options, console);
  const Destination destination(flags.output, sources.paths());
  const bool backward = wants_backward(flags, sources, destination);
  const MissingAxes axes(sources, flags.options.layout, console);
  Inputs inputs(sources, axes, flags.inputs, flags.options.layout, console);
  Options options = flags.options;
  flags.inputs.formats.name_blocks_in(options);
  Operands operands = inputs.on_host();
  describe_output(operands, options, flags.out_dtype, !destination.holds_only_out());
  apply_sequence_tensors(sources, operands, options);

  // Planning comes before allocating the results, so that shapes which make no sense cost no memory.
  const Device device = flags.device.open();
  inputs.upload(device, operands);
  std::vector<ReadyPass> passes = {{device, Pass::forward, options, operands}};
  if (backward) {
    describe_gradients(operands, flags.bias_grad);
    passes.emplace_back(device, Pass::backward, options, operands);
  }
  const std::vector<NamedTensor> results = allocate_results(device, operands, sources, axes);

  Report report{.lines = {}, .document = {{"device", device.name()}, {"output", flags.output}}};
  report.add_inputs(sources);
  for (size_t index = 0; index < passes.size(); ++index) {
    console.progress(index, passes.size(), name_of(passes[index].pass()));
    const Stopwatch stopwatch;
    if (has_queries(operands)) passes[index].run(operands);
    device.synchronize();
    report.add_pass(device, passes[index], stopwatch.seconds());
  }

  // The file comes first, so that it is complete even if the reader of standard output has gone.
  destination.write(results, console);
  report.add_results(flags.output, results);
  for (const std::string& line : report.lines) console.line(line);
  console.document(report.document);
  return Exit::success;
}

}  // namespace anyattn::cli
