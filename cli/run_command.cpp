#include <optional>

#include "cli/command.hpp"
#include "cli/common_flags.hpp"
#include "cli/ready_pass.hpp"
#include "cli/run/destination.hpp"
#include "cli/run/inputs.hpp"
#include "cli/run/results.hpp"
#include "cli/run/roles.hpp"
#include "cli/run/sequences.hpp"
#include "cli/stopwatch.hpp"

namespace anyattn::cli {
namespace {

std::string input_help() {
  std::vector<std::string> names;
  names.reserve(kRoles.size());
  for (const Role& role : kRoles) names.emplace_back(role.name);
  return "A .safetensors, .npz or .npy file, NAME=FILE, or NAME=FILE:TENSOR. A .npy file's name gives its role, or "
         "else "
         "they are q, k and v in turn. The names are " +
         joined(names);
}

// What was done, in the two forms that it can be printed in.
struct Report {
  std::vector<std::string> lines;
  Json::Object document;

  void add_inputs(const Sources& sources) {
    Json::Object inputs;
    for (const Role& role : kRoles) {
      const Sources::Source* source = sources.find(role.name);
      if (source == nullptr) continue;
      const Entry& entry = source->entry;
      inputs.emplace_back(role.name,
                          Json::Object{{"file", entry.path}, {"tensor", entry.member.empty() ? Json() : entry.member}});
    }
    document.emplace_back("inputs", inputs);
    document.emplace_back("ignored", sources.ignored());
  }

  void add_pass(const Device& device, const ReadyPass& pass, double seconds) {
    lines.push_back(concat(name_of(pass.pass()), " on ", device.name(), ": ", duration_text(seconds), " with kernel ",
                           pass.plan().kernel()));
    Json::Object described = pass.described();
    described.emplace_back("seconds", seconds);
    document.emplace_back(name_of(pass.pass()), described);
  }

  void add_results(const std::string& path, const std::vector<NamedTensor>& results) {
    lines.push_back("wrote " + path);
    Json::Object tensors;
    for (const auto& [name, tensor] : results) {
      lines.push_back(concat("  ", name, ": ", name_of(tensor.dtype()), ' ', shape_text(tensor.shape())));
      tensors.emplace_back(name, Json::Object{{"dtype", name_of(tensor.dtype())}, {"shape", tensor.shape()}});
    }
    document.emplace_back("tensors", tensors);
  }
};

class RunCommand final : public Command {
 public:
  std::vector<FlagGroup> flags() override {
    return {
        {"Files",
         {{"INPUT", "...", input_flags_.arguments, input_help()},
          {"-o,--output", "OUT", output_, "A .safetensors or .npz file for every result, or a .npy file for out alone"},
          {"--prefix", "TEXT", input_flags_.prefix, "Which of several layers in an archive to take, such as layers.0"},
          {"--ignore", "TENSOR,...", input_flags_.ignore, "Leave out these tensors of the archives"},
          {"--dtype", "f32|f16|bf16", input_flags_.dtype, "Round q, k, v and d_out to this (default: as stored)"},
          {"--out-dtype", "f32|f16|bf16", out_dtype_, "Type of out: f32 or k's (default: q's)"},
          {"--bias-grad", bias_grad_, "Also compute dbias"}}},
        attention_flags(options_),
        device_flags_.flags(options_)};
  }

  Exit run(Console& console) override {
    if (input_flags_.arguments.empty() || output_.empty()) refuse("usage: anyattn run INPUT... -o OUT (see --help)");
    const Sources sources(input_flags_, options_, console);
    const Destination destination(output_, sources.paths());
    const bool backward = wants_backward(sources, destination);
    const MissingAxes axes(sources, options_.layout, console);
    Inputs inputs(sources, axes, input_flags_.dtype, console);
    Operands operands = inputs.on_host();
    describe_output(operands, options_.layout, out_dtype_, !destination.holds_only_out());
    apply_sequence_tensors(sources, operands, options_);

    // Planning comes before allocating the results, so that shapes which make no sense cost no memory.
    const Device device = device_flags_.open();
    inputs.upload(device, operands);
    std::vector<ReadyPass> passes = {{device, Pass::forward, options_, operands}};
    if (backward) {
      describe_gradients(operands, bias_grad_);
      passes.emplace_back(device, Pass::backward, options_, operands);
    }
    const std::vector<NamedTensor> results = allocate_results(device, operands, sources, axes);

    Report report{.lines = {}, .document = {{"device", device.name()}, {"output", output_}}};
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
    report.add_results(output_, results);
    for (const std::string& line : report.lines) console.line(line);
    console.document(report.document);
    return Exit::success;
  }

 private:
  [[nodiscard]] bool wants_backward(const Sources& sources, const Destination& destination) const {
    if (bias_grad_ && sources.find("bias") == nullptr) refuse("--bias-grad needs a tensor named bias");
    if (sources.find("d_out") != nullptr) {
      if (destination.holds_only_out())
        refuse(output_, ": a .npy file has no room for gradients; use .safetensors or .npz");
      return true;
    }
    if (bias_grad_) refuse("--bias-grad needs a tensor named d_out");
    if (sources.find("d_lse") != nullptr) refuse("d_lse needs a tensor named d_out, which may be zeros");
    return false;
  }

  InputFlags input_flags_;
  std::string output_;
  std::optional<DType> out_dtype_;
  bool bias_grad_ = false;
  Options options_;
  DeviceFlags device_flags_;
};

}  // namespace

std::unique_ptr<Command> run_command() { return std::make_unique<RunCommand>(); }

}  // namespace anyattn::cli
