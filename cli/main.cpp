// The list of commands, and the step from arguments to an exit code.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <anyattn/device.hpp>
#include <anyattn/error.hpp>
#include <iostream>
#include <new>
#include <span>
#include <string_view>

#include "cli/command.hpp"

namespace anyattn::cli {
namespace {

struct Subcommand {
  const char* name;
  std::unique_ptr<Command> command;
  const char* summary;
};

void add_flag(CLI::App& parser, const std::string& group, const Flag& flag) {
  if (flag.values == Flag::Values::none) {
    parser.add_flag_callback(flag.names, [flag] { flag.set({}); }, flag.help)->group(group)->disable_flag_override();
    return;
  }
  const auto set_all = [flag](const CLI::results_t& texts) {
    for (const std::string& text : texts) concerning(flag.names, [&] { flag.set(text); });
    return true;
  };
  CLI::Option* option = parser.add_option(flag.names, set_all, flag.help)->option_text(flag.value_name)->group(group);
  if (flag.values != Flag::Values::list) return;
  option->take_all();
  if (option->get_positional()) {
    option->expected(-1);
  } else {
    option->delimiter(',');
  }
}

Exit parse_and_run(int argc, char** argv, Console& console) {
  const std::array subcommands = {
      Subcommand{"devices", devices_command(), "List the devices and their kernels"},
      Subcommand{"run", run_command(), "Compute attention, and its gradients, on tensors from files"},
      Subcommand{"check", check_command(), "Check the kernels against an f64 reference"},
      Subcommand{"bench", bench_command(), "Time the standard workloads or a given shape"},
  };
  CLI::App parser("Exact FlashAttention, forward and backward, on any device", "anyattn");
  parser.set_version_flag("--version", version());
  parser.require_subcommand(0, 1);
  for (const auto& [name, command, summary] : subcommands) {
    CLI::App& subparser = *parser.add_subcommand(name, summary);
    subparser.add_flag("--json", "Print the result as JSON")->disable_flag_override();
    for (const FlagGroup& group : command->flags()) {
      for (const Flag& flag : group.flags) add_flag(subparser, group.title, flag);
    }
  }
  try {
    parser.parse(argc, argv);
  } catch (const CLI::Success& help_or_version) {
    parser.exit(help_or_version);
    return Exit::success;
  } catch (const CLI::ParseError& error) {
    refuse(error.what(), " (see --help)");
  }
  for (const Subcommand& subcommand : subcommands) {
    if (parser.got_subcommand(subcommand.name)) return subcommand.command->run(console);
  }
  std::cerr << parser.help();
  return Exit::refused;
}

Exit run_guarded(int argc, char** argv, Console& console) {
  try {
    reopen_closed_streams();
    const Exit exit = parse_and_run(argc, argv, console);
    if (!std::cout.flush()) throw std::runtime_error("cannot write to standard output");
    return exit;
  } catch (const Refusal& refusal) {
    console.error(refusal.what());
    return Exit::refused;
  } catch (const Error& error) {
    console.error(error.what());
    const bool refused = error.status() == ANYATTN_INVALID_ARGUMENT || error.status() == ANYATTN_UNSUPPORTED;
    return refused ? Exit::refused : Exit::failed;
  } catch (const std::bad_alloc&) {
    console.error("out of host memory");
  } catch (const std::exception& error) {
    console.error(error.what());
  }
  return Exit::failed;
}

}  // namespace
}  // namespace anyattn::cli

int main(int argc, char** argv) {
  // Found before parsing, so that a mistake in the other flags is reported as JSON too.
  const auto is_json_flag = [](std::string_view argument) { return argument == "--json"; };
  anyattn::cli::Console console(std::ranges::any_of(std::span(argv, argc), is_json_flag));
  return static_cast<int>(anyattn::cli::run_guarded(argc, argv, console));
}
