#include "openmp.hpp"

#include <dlfcn.h>

#include <atomic>
#include <csetjmp>
#include <fstream>
#include <sstream>

#include "fork.hpp"

namespace anyattn::python {
namespace {

// The runtimes of GNU, LLVM and Intel all export this as GOMP_parallel.
using Parallel = void (*)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);

std::atomic<void*> borrowed = nullptr;
std::atomic<bool> has_forked = false;
[[maybe_unused]] const bool kForkHandler = on_fork([] { has_forked = true; });

// The handler misses a fork that came before this module was loaded, but Linux keeps a flag for one. Where that cannot
// be read, the answer is the safe one.
bool may_be_forked_child() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  constexpr int kFieldsBeforeFlags = 6;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < kFieldsBeforeFlags; ++field) fields >> skipped;
  unsigned flags = 0;
  return !(fields >> flags) || (flags & kForkedWithoutExec) != 0;
}

struct Region {
  void (*work)(void*);
  void* argument;
  std::jmp_buf exit;
};

// A signal handler may fork during the work. The child must then jump past the region's barrier.
void work_in_region(void* context) {
  Region& region = *static_cast<Region*>(context);
  region.work(region.argument);
  // NOLINTNEXTLINE(modernize-avoid-setjmp-longjmp): Only OpenMP's own frames lie between.
  if (has_forked) std::longjmp(region.exit, 1);
}

// A count of 0 takes the whole team. Asking for fewer would make GNU's runtime end the rest, and start them again.
void run_team(void* parallel, void (*work)(void*), void* argument) {
  Region region{work, argument, {}};
  // NOLINTNEXTLINE(modernize-avoid-setjmp-longjmp)
  if (setjmp(region.exit) == 0) reinterpret_cast<Parallel>(parallel)(work_in_region, &region, 0, 0);
}

}  // namespace

void borrow_openmp(const std::optional<std::string>& library) {
  // The handle stays open, so that the runtime cannot be unloaded.
  void* const handle = library && !may_be_forked_child() ? dlopen(library->c_str(), RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  borrowed = handle == nullptr ? nullptr : dlsym(handle, "GOMP_parallel");
}

void lend_openmp_team(Launch& launch) {
  launch.team_context = has_forked ? nullptr : borrowed.load();
  if (launch.team_context != nullptr) launch.run_team = run_team;
}

}  // namespace anyattn::python
