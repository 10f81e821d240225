#pragma once

#include <memory>
#include <vector>

#include "cli/console.hpp"
#include "cli/failure.hpp"
#include "cli/flag.hpp"

namespace anyattn::cli {

// A subcommand. main.cpp names it, adds --json, and turns what it throws into a message and an exit code.
class Command {
 public:
  virtual ~Command() = default;

  // The flags write into this object before run().
  virtual std::vector<FlagGroup> flags() = 0;
  virtual Exit run(Console& console) = 0;
};

std::unique_ptr<Command> devices_command();
std::unique_ptr<Command> run_command();
std::unique_ptr<Command> check_command();
std::unique_ptr<Command> bench_command();

}  // namespace anyattn::cli
