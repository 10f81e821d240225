// Tests the promises of anyattn.h that hold across releases, and its refusals of broken calls.
#include <gtest/gtest.h>

#include <cstddef>
#include <thread>

#include "tests/api/support.hpp"

namespace anyattn::tests {
namespace {

// This is what a caller with a later header passes.
template <class Struct>
struct Newer {
  explicit Newer(const Struct& fields) : known(fields) { known.size = sizeof *this; }

  Struct known;
  uint64_t added = 0;
};

std::string outcome(anyattn_status status) {
  return refusal([=] { check(status); });
}

class Abi : public testing::Test {
 protected:
  std::string forward(const anyattn_options* settings, const anyattn_operands* tensors,
                      const anyattn_launch* launch = nullptr) const {
    problem.clear(Pass::forward);
    const anyattn_status status = anyattn_run(problem.device.c(), ANYATTN_FORWARD, settings, tensors, launch);
    return status == ANYATTN_OK ? problem.faults(Pass::forward) : outcome(status);
  }

  Problem problem{Device::open("cpu"), {.name = "", .sizes = {1, 2, 5, 6, 8}}};
  anyattn_options options = Options().c();
  anyattn_operands operands = problem.operands.c();
};

TEST_F(Abi, TheTableOfOperandsListsEveryFieldInOrder) {
  const auto* next = &operands.q;
  for (const detail::OperandTraits& traits : detail::kOperands)
    EXPECT_EQ(&(operands.*traits.field), next++) << traits.name;
  EXPECT_EQ(offsetof(anyattn_operands, q) + (detail::kOperands.size() * sizeof(anyattn_tensor)), sizeof operands);
}

TEST_F(Abi, NullOptionsAndLaunchMeanTheDefaults) { EXPECT_EQ(forward(nullptr, &operands), ""); }

TEST_F(Abi, FieldsPastAnOlderSizeAreNotRead) {
  options.size = offsetof(anyattn_options, scale);
  options.causal = 1;
  operands.size = offsetof(anyattn_operands, d_out);
  operands.mask.dtype = 99;
  anyattn_launch launch = Launch{.thread_index = -1}.c();
  launch.size = offsetof(anyattn_launch, workspace);
  EXPECT_EQ(forward(&options, &operands, &launch), "");
}

TEST_F(Abi, ANewerStructIsTakenUnlessItSetsANewField) {
  Newer newer_options(options);
  Newer newer_operands(operands);
  Newer newer_launch(Launch().c());
  const auto call = [&] { return forward(&newer_options.known, &newer_operands.known, &newer_launch.known); };
  EXPECT_EQ(call(), "");
  const std::string lacks = " sets a field that anyattn " + version() + " does not have";
  newer_options.added = 1;
  EXPECT_EQ(call(), "options" + lacks);
  newer_launch.added = 1;
  EXPECT_EQ(call(), "launch" + lacks);
  newer_operands.added = 1;
  EXPECT_EQ(call(), "operands" + lacks);
}

TEST_F(Abi, PlanInfoIsWrittenOnlyUpToItsSize) {
  const Plan plan = problem.plan(Pass::forward);
  anyattn_plan_info older{offsetof(anyattn_plan_info, block_q), nullptr, 0, -1, -1};
  check(anyattn_plan_get_info(plan.c(), &older));
  EXPECT_EQ(older.kernel, plan.kernel());
  EXPECT_EQ(older.block_q, -1);

  Newer newer(older);
  newer.added = 7;
  check(anyattn_plan_get_info(plan.c(), &newer.known));
  EXPECT_EQ(newer.known.block_q, plan.block_q());
  EXPECT_EQ(newer.added, 7U);
}

TEST_F(Abi, ImplausibleStructsAreRefused) {
  options.reserved[4] = 1;
  EXPECT_EQ(forward(&options, &operands), "options.reserved is not zero");
  for (const size_t size : {0, 13, 1 << 20}) {
    operands.size = size;
    EXPECT_EQ(forward(nullptr, &operands),
              "operands.size is " + std::to_string(size) + ", but must be the struct's sizeof");
  }
}

TEST_F(Abi, NullArgumentsAreRefusedByName) {
  anyattn_device* device = problem.device.c();
  const Plan plan = problem.plan(Pass::forward);
  EXPECT_EQ(forward(&options, nullptr), "operands is null");
  EXPECT_EQ(outcome(anyattn_run(nullptr, ANYATTN_FORWARD, &options, &operands, nullptr)), "device is null");
  EXPECT_EQ(outcome(anyattn_plan_create(device, ANYATTN_FORWARD, &options, &operands, nullptr)), "plan is null");
  EXPECT_EQ(outcome(anyattn_plan_run(nullptr, &operands, nullptr)), "plan is null");
  EXPECT_EQ(outcome(anyattn_plan_get_info(plan.c(), nullptr)), "info is null");
  EXPECT_EQ(outcome(anyattn_plan_time(plan.c(), &operands, nullptr, 1, nullptr)), "seconds is null");
  EXPECT_EQ(outcome(anyattn_merge(device, nullptr, nullptr)), "operands is null");
  EXPECT_EQ(outcome(anyattn_append_kv(device, nullptr, nullptr)), "operands is null");
  EXPECT_EQ(outcome(anyattn_device_open(nullptr, &device)), "name is null");
  EXPECT_EQ(outcome(anyattn_device_open("cpu", nullptr)), "device is null");
  EXPECT_EQ(outcome(anyattn_buffer_allocate(device, 1, nullptr)), "buffer is null");
  EXPECT_EQ(outcome(anyattn_buffer_upload(device, problem.q.data(), 0, nullptr, 1)), "host is null");
  EXPECT_EQ(outcome(anyattn_buffer_download(device, nullptr, 0, &options, 1)), "buffer is null");
  EXPECT_EQ(outcome(anyattn_tensor_contiguous(nullptr, ANYATTN_F32, 1, nullptr, &operands.q)), "shape is null");
}

TEST_F(Abi, AnUnknownPassIsRefused) {
  EXPECT_EQ(outcome(anyattn_run(problem.device.c(), 2, &options, &operands, nullptr)),
            "pass is 2, which is not ANYATTN_FORWARD or ANYATTN_BACKWARD");
}

TEST_F(Abi, QueriesOutOfRangeGiveNothing) {
  EXPECT_EQ(anyattn_backend_name(anyattn_backend_count()), nullptr);
  EXPECT_EQ(anyattn_backend_device_name(0, 1), nullptr);
  EXPECT_EQ(anyattn_device_kernel_name(problem.device.c(), problem.device.kernels().size()), nullptr);
  EXPECT_EQ(anyattn_device_name(nullptr), nullptr);
  EXPECT_EQ(anyattn_dtype_size(99), 0U);
}

TEST_F(Abi, EachThreadHasItsOwnLastError) {
  EXPECT_EQ(forward(&options, nullptr), "operands is null");
  std::thread([] { EXPECT_EQ(outcome(anyattn_device_open("cpu", nullptr)), "device is null"); }).join();
  EXPECT_STREQ(anyattn_last_error(), "operands is null");
}

}  // namespace
}  // namespace anyattn::tests
