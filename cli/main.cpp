// Turns whatever a command throws into a message and an exit code.
#include <algorithm>
#include <anyattn/error.hpp>
#include <iostream>
#include <new>
#include <string>
#include <vector>

#include "cli/commands.hpp"
#include "cli/os/terminal.hpp"

namespace anyattn::cli {
namespace {

Exit run_guarded(const std::vector<std::string>& arguments, Console& console) {
  try {
    os::prepare_streams();
    const Exit exit = parse_and_run(arguments, console);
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
  const std::vector<std::string> arguments = anyattn::cli::os::arguments(argc, argv);
  // The flag is found before parsing, so that a mistake in the other flags is reported as JSON too.
  anyattn::cli::Console console(std::ranges::count(arguments, "--json") > 0);
  return static_cast<int>(anyattn::cli::run_guarded(arguments, console));
}
