// Turns whatever a command throws into a message and an exit code.
#include <algorithm>
#include <anyattn/error.hpp>
#include <iostream>
#include <new>
#include <span>
#include <string_view>

#include "cli/commands.hpp"

namespace anyattn::cli {
namespace {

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
  // The flag is found before parsing, so that a mistake in the other flags is reported as JSON too.
  const auto is_json_flag = [](std::string_view argument) { return argument == "--json"; };
  anyattn::cli::Console console(std::ranges::any_of(std::span(argv, argc), is_json_flag));
  return static_cast<int>(anyattn::cli::run_guarded(argc, argv, console));
}
