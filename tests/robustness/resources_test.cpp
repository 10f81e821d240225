// These tests run out of memory, and run for long.
#include <gtest/gtest.h>

#include "testkit/harness/buffer_layout.hpp"
#include "testkit/random.hpp"
#include "tests/api/support.hpp"

#ifdef __GLIBC__
#include <malloc.h>
#endif

// The sanitizers would otherwise abort where the allocator refuses.
// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage)
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() { return "allocator_may_return_null=1"; }
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_options() { return "allocator_may_return_null=1"; }
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)

namespace anyattn::tests {
namespace {

// This is more than an address space holds.
constexpr uint64_t kTooManyBytes = uint64_t{1} << 50;

void expect_it_still_works(const Device& device) {
  const Problem problem(device, {.name = "", .sizes = {1, 2, 70, 90}});
  problem.run(Pass::forward);
  EXPECT_EQ(problem.faults(Pass::forward), "");
}

TEST(OutOfMemory, ForABufferLeavesTheDeviceWorking) {
  for (const Device& device : Device::all()) {
    for (const uint64_t bytes : {kTooManyBytes, UINT64_MAX}) {
      const std::string message = refusal([&] { Buffer(device, bytes); }, ANYATTN_OUT_OF_MEMORY);
      EXPECT_FALSE(message.starts_with("status") || message == "the call succeeded")
          << device.name() << ": " << message;
    }
    expect_it_still_works(device);
  }
}

TEST(OutOfMemory, ForScratchLeavesTheCpuWorking) {
  // A 16-bit dq is summed in f32. The call must fail before it looks for its operands, which are nowhere.
  const Device device = Device::open("cpu");
  const testkit::Case spec{.name = "", .sizes = {1, 1 << 16, 1 << 27, 1024}, .dtype = DType::bf16};
  const Buffer nowhere(device, 1);
  const Operands operands = testkit::BufferLayout(spec).operands(nowhere.data());
  const uint64_t bytes = Plan(device, Pass::backward, {}, operands).workspace_bytes();
  ASSERT_GE(bytes, kTooManyBytes);
  const std::string message = refusal([&] { Attention(device).run(Pass::backward, operands); }, ANYATTN_OUT_OF_MEMORY);
  EXPECT_TRUE(message.starts_with("cpu cannot allocate ")) << message;
  expect_it_still_works(device);
}

// Returns 0 where it is not known, as under the sanitizers, which report leaks themselves.
int64_t host_bytes_in_use() {
#ifdef __GLIBC__
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
#else
  return 0;
#endif
}

// Makes five calls of the library, one of them refused, on a shape that has most likely not come before.
void call_on_a_new_shape(const Problem& all, testkit::Random& random) {
  const int rows = random.between(1, 48);
  const int keys = random.between(1, 300);
  const View q = all.q.sliced(2, 0, rows);
  const View k = all.k.sliced(2, 0, keys);
  const View v = all.v.sliced(2, 0, keys);
  const Options options{.causal = true, .q_offset = random.between(0, keys), .scale = random.unit()};
  const Attention attention(Device::open(all.device.name()), options);
  const auto [out, lse] = attention.forward(q, k, v);
  const Gradients gradients = attention.backward(all.d_out.sliced(2, 0, rows), q, k, v, out, lse);
  const Plan plan(all.device, Pass::forward, options, {.q = q, .k = k, .v = v, .out = out});
  merge(all.device, std::array{Part{out, lse}}, {gradients.dq, {}});
  EXPECT_THROW(std::ignore = attention.forward(q, k, all.v), Error);
  all.device.synchronize();
}

TEST(TenThousandCalls, WithChangingShapesLeakNothing) {
  constexpr int kShapes = 2000;
  for (const Device& device : Device::all()) {
    const Problem all(device, {.name = "", .sizes = {1, 1, 48, 301, 8}});
    // A software device is slow, and what it shares with hardware would show as well in fewer calls.
    const int shapes = is_software(device) ? kShapes / 10 : kShapes;
    testkit::Random random(0);
    // These first calls fill every cache.
    for (int shape = 0; shape < shapes / 2; ++shape) call_on_a_new_shape(all, random);
    const int64_t before = host_bytes_in_use();
    for (int shape = 0; shape < shapes; ++shape) call_on_a_new_shape(all, random);
    // The allocator's smallest block is 32 bytes.
    EXPECT_LT(host_bytes_in_use() - before, 32 * shapes) << device.name();
  }
}

}  // namespace
}  // namespace anyattn::tests
