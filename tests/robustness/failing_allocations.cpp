// Fails each of the host allocations of a first call on the CPU in turn. Every failure must be an error return or do no
// harm, and the next call must work. Each trial has a process of its own, so that the library starts anew.
#include <anyattn/anyattn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <new>

namespace {

// Of this thread's allocations, so many succeed before one fails. If it is negative, none fails.
thread_local int successes_left = -1;

enum Verdict : uint8_t { recovered, broken, nothing_failed };

constexpr int64_t kLength = 128;
constexpr int64_t kDim = 32;
using Values = std::array<float, kLength * kDim>;

anyattn_tensor tensor_of(Values& values) {
  return {values.data(), 0, ANYATTN_F32, 4, {1, 1, kLength, kDim}, {0, 0, kDim, 1}};
}

// Equal values give their own mean. A wrong result counts as a fault of the library.
anyattn_status attend() {
  Values ones{};
  Values out{};
  ones.fill(1);
  anyattn_operands operands{};
  operands.size = sizeof operands;
  operands.q = operands.k = operands.v = tensor_of(ones);
  operands.out = tensor_of(out);
  anyattn_device* device = nullptr;
  anyattn_status status = anyattn_device_open("cpu", &device);
  if (status == ANYATTN_OK) status = anyattn_run(device, ANYATTN_FORWARD, nullptr, &operands, nullptr);
  anyattn_device_close(device);
  const float expected = status == ANYATTN_OK ? 1 : 0;
  const bool is_right = std::ranges::all_of(out, [&](float value) { return std::abs(value - expected) < 1e-5; });
  return is_right ? status : ANYATTN_INTERNAL_ERROR;
}

Verdict trial(int successes) {
  successes_left = successes;
  const anyattn_status first = attend();
  if (successes_left >= 0) return first == ANYATTN_OK ? nothing_failed : broken;
  if ((first == ANYATTN_OK || first == ANYATTN_OUT_OF_MEMORY) && attend() == ANYATTN_OK) return recovered;
  std::fprintf(stderr, "status %d: %s\n", first, anyattn_last_error());
  return broken;
}

}  // namespace

// NOLINTBEGIN(misc-new-delete-overloads, readability-inconsistent-declaration-parameter-name)
void* operator new(size_t bytes) {
  if (successes_left-- == 0) throw std::bad_alloc();
  return std::malloc(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
// NOLINTEND(misc-new-delete-overloads, readability-inconsistent-declaration-parameter-name)

int main() {
  int faults = 0;
  for (int successes = 0; faults < 10; ++successes) {
    const pid_t child = fork();
    if (child == 0) _exit(trial(successes));
    int status = 0;
    if (waitpid(child, &status, 0) != child) return EXIT_FAILURE;
    if (WIFEXITED(status) && WEXITSTATUS(status) == nothing_failed) {
      std::printf("failed each of %d allocations\n", successes);
      return faults == 0 && successes > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    if (status == 0) continue;
    std::fprintf(stderr, "the library did not recover when allocation %d failed\n", successes);
    ++faults;
  }
  return EXIT_FAILURE;
}
