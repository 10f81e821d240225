#include "cli/os/signal_cleanup.hpp"

#include <unistd.h>

#include <array>
#include <climits>
#include <csignal>

namespace anyattn::cli::os {
namespace {

// These are the signals of POSIX that end a process and can be caught.
constexpr std::array kFatalSignals = {SIGABRT, SIGALRM, SIGBUS,  SIGFPE,    SIGHUP, SIGILL,  SIGINT,
                                      SIGPIPE, SIGPROF, SIGQUIT, SIGSEGV,   SIGSYS, SIGTERM, SIGTRAP,
                                      SIGUSR1, SIGUSR2, SIGXCPU, SIGVTALRM, SIGXFSZ};

// The handler may run on any thread, even while the destructor does, so the path's memory is never freed.
std::array<char, PATH_MAX> path_to_remove;

// The process then dies of the same signal, which tells a shell to stop its loop too.
void remove_and_die(int number) {
  unlink(path_to_remove.data());
  signal(number, SIG_DFL);
  raise(number);
}

}  // namespace

RemoveOnSignal::RemoveOnSignal(const std::filesystem::path& path) {
  path_to_remove = {};
  path.native().copy(path_to_remove.data(), path_to_remove.size() - 1);
  for (const int number : kFatalSignals) {
    // A signal that is ignored, as under nohup, or that has a handler stays as it is.
    struct sigaction current{};
    if (sigaction(number, nullptr, &current) != 0 || current.sa_handler != SIG_DFL) continue;
    handled_.push_back(number);
    signal(number, remove_and_die);
  }
}

RemoveOnSignal::~RemoveOnSignal() {
  for (const int number : handled_) signal(number, SIG_DFL);
}

}  // namespace anyattn::cli::os
