// These tests run the Metal back end over the mock, through the public interface.
#include <anyattn/metal.h>
#include <gmock/gmock.h>

#include "shader/programs.hpp"
#include "tests/api/support.hpp"
#include "tests/metal/mock/control.hpp"
#include "tests/metal/mock/objc.hpp"
#include "tests/sample.hpp"

// NOLINTBEGIN(readability-identifier-naming)
extern "C" anyattn::mock::Object* MTLCreateSystemDefaultDevice();
extern "C" anyattn::mock::Object* objc_lookUpClass(const char* name);
// NOLINTEND(readability-identifier-naming)

namespace anyattn::tests {
namespace {

using mock::conditions;
using mock::Object;
using mock::send;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

constexpr size_t kPrivateStorage = 2 << 4;
constexpr long kTimeout = 2;
constexpr long kOutOfMemory = 8;

const testkit::Case kSmall{.name = "small", .sizes = {.heads = 2, .q_len = 70}};

mock::Strong owned(Object* object) {
  return {object, [](Object* each) { send<void>(each, "release"); }};
}

// Each has a device of its own, which the back end meets for the first time.
struct Engine {
  [[nodiscard]] Device adopted() const {
    anyattn_device* handle = nullptr;
    check(anyattn_metal_device_adopt(queue.get(), &handle));
    return Device(handle);
  }

  // Gives the handle.
  [[nodiscard]] void* buffer_for(const Device& adopter, size_t bytes, size_t options = 0) const {
    void* handle = nullptr;
    const mock::Strong buffer = owned(send(device.get(), "newBufferWithLength:options:", bytes, options));
    check(anyattn_metal_buffer_adopt(adopter.c(), buffer.get(), &handle));
    return handle;
  }

  // Lets the queue's work run, without the back end's knowledge.
  void finish() const {
    const mock::Strong pool = owned(send(send(objc_lookUpClass("NSAutoreleasePool"), "alloc"), "init"));
    Object* commands = send(queue.get(), "commandBuffer");
    send<void>(commands, "commit");
    send<void>(commands, "waitUntilCompleted");
  }

  mock::Strong device = owned(MTLCreateSystemDefaultDevice());
  mock::Strong queue = owned(send(device.get(), "newCommandQueue"));
};

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  if (const size_t at = text.find(from); at != std::string::npos) text.replace(at, from.size(), to);
  return text;
}

// Removes the barrier between staging A and B and multiplying them.
std::string without_a_barrier(std::string source) {
  const size_t staging = source.find("    NtLoader_stage_0(");
  const size_t call = source.find("synchronize_0();", staging);
  return call == std::string::npos ? source : source.insert(call, "// ");
}

std::string with_k_and_v_swapped(std::string source) {
  if (source.find("[[buffer(2)]]") == std::string::npos) return source;
  source = replaced(std::move(source), "[[buffer(1)]]", "[[buffer( 2)]]");
  return replaced(std::move(source), "[[buffer(2)]]", "[[buffer(1)]]");
}

std::string refusal_of_device() {
  return refusal([] { std::ignore = Engine().adopted(); }, ANYATTN_DEVICE_UNAVAILABLE);
}

class Metal : public testing::Test {
 protected:
  // Its own device would otherwise be tested under some test's conditions.
  static void SetUpTestSuite() { Device::open("metal"); }

  void SetUp() override { conditions.is_apple_silicon = false; }  // Such a GPU has fewer kernels to test.
  void TearDown() override { conditions = {}; }

  static void expect_to_be_caught(std::string (*fault)(std::string)) {
    testkit::Case spec = kSmall;
    spec.forward_only = true;
    const Device device = Engine().adopted();
    ASSERT_THAT(conformance_of(device, {spec}, "portable").faults, IsEmpty());
    conditions.edit_source = fault;
    EXPECT_THAT(conformance_of(device, {spec}, "portable").faults, Contains(HasSubstr(": out: ")));
  }
};

TEST_F(Metal, ASampleConformsAndRunsEveryProgram) {
  std::vector<testkit::Case> cases = small_cases(23);
  std::ranges::copy(mask_cases(), std::back_inserter(cases));
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const int dim : {64, 128}) {
      const testkit::Case spec{.name = "quantised", .sizes = {1, 1, dim / 16, 70, dim}, .dtype = dtype};
      cases.push_back(testkit::quantised(spec, Format::q8_0, dim == 64 ? Format::q4_0 : Format::q8_0));
    }
  }
  for (const int block_q : {0, 128}) {  // These take five products, and the tall forward with seven.
    cases.push_back({.name = "tall", .sizes = {1, 1, 140, 70}, .options = {.block_q = block_q}});
  }
  expect_conformance(Device::open("metal"), cases);
  const testkit::Case in_f16{
      .name = "kept", .sizes = kSmall.sizes, .dtype = DType::f16, .options = {.kernel = "subgroup-matrix"}};
  EXPECT_NO_THROW(std::ignore = Problem(Device::open("metal"), in_f16).plan(Pass::forward)) << "a self-test has failed";
  for (const shader::Program* program : shader::programs::kAll) {
    EXPECT_TRUE(program->msl.empty() || mock::has_run(program->msl)) << program->name;
  }
}

TEST_F(Metal, DISABLED_ABroadSampleConforms) { expect_conformance(Device::open("metal"), small_cases(5)); }

TEST_F(Metal, ARemovedBarrierIsCaught) { expect_to_be_caught(without_a_barrier); }
TEST_F(Metal, ASwappedBindingIsCaught) { expect_to_be_caught(with_k_and_v_swapped); }

TEST_F(Metal, TheSelfTestRefusesADeviceThatMiscomputes) {
  conditions.edit_source = with_k_and_v_swapped;
  EXPECT_THAT(refusal_of_device(),
              AllOf(StartsWith("kernel portable failed its self-test in f16 at head dim 64 on Mock GPU"),
                    HasSubstr(" of out is "), HasSubstr("please report this")));
}

TEST_F(Metal, AnotherLayoutOfMatricesDropsThatKernelAndKeepsTheDevice) {
  conditions.is_apple_silicon = true;
  conditions.edit_source = [](std::string source) {
    for (const auto& [from, to] : {std::pair{"()[0]", "()[ 1]"}, {"()[1]", "()[ 0]"}}) {
      for (const char* matrix : {"whole.thread_elements", "result.thread_elements"}) {
        source = replaced(std::move(source), std::string(matrix) + from, std::string(matrix) + to);
      }
    }
    return source;
  };
  testkit::Case spec = kSmall;
  spec.dtype = DType::f16;
  Problem problem(Engine().adopted(), spec);
  EXPECT_EQ(problem.plan(Pass::forward).kernel(), "portable");
  problem.run(Pass::forward);
  EXPECT_EQ(problem.faults(Pass::forward), "");
  problem.inputs.options.kernel = "subgroup-matrix";
  EXPECT_THAT([&] { problem.run(Pass::forward); },
              testing::ThrowsMessage<Error>(HasSubstr("kernel subgroup-matrix failed its self-test")));
}

TEST_F(Metal, TheSelfTestPassesOnTheCompilersComplaint) {
  conditions.edit_source = [](std::string source) { return source.insert(0, "#include <no_such_header>\n"); };
  EXPECT_THAT(refusal_of_device(), AllOf(HasSubstr("Metal failed while compiling "), HasSubstr("no_such_header")));
}

TEST_F(Metal, APipelinesThreadLimitIsNamed) {
  conditions.most_threads = 32;
  EXPECT_THAT(refusal_of_device(), HasSubstr(" threads, but this Metal device gives it 32"));
}

TEST_F(Metal, ACommandBuffersErrorIsReportedFromThenOn) {
  const Problem problem(Engine().adopted(), kSmall);
  const Plan plan = problem.plan(Pass::forward);
  conditions.command_error = kTimeout;
  plan.run(problem.operands);
  EXPECT_EQ(refusal([&] { problem.device.synchronize(); }, ANYATTN_DEVICE_ERROR),
            "Metal failed while running work: a planted error");
  conditions.command_error = 0;
  EXPECT_THAT(refusal([&] { plan.run(problem.operands); }, ANYATTN_DEVICE_ERROR),
              StartsWith("Metal failed while running work"));
}

TEST_F(Metal, ACommandBufferThatLackedMemoryIsReportedOnceBeforeAnyResult) {
  const Engine engine;
  const Problem problem(engine.adopted(), kSmall);
  const Plan plan = problem.plan(Pass::forward);
  conditions.command_error = kOutOfMemory;
  plan.run(problem.operands);
  engine.finish();
  conditions.command_error = 0;
  const Buffer allocated_meanwhile(problem.device, 256);  // This might try again after lack of memory, and so hide it.
  EXPECT_EQ(refusal([&] { std::ignore = problem.results.out.to_host(); }, ANYATTN_OUT_OF_MEMORY),
            "Metal failed while running work: a planted error");
  plan.run(problem.operands);
  EXPECT_EQ(problem.faults(Pass::forward), "");
}

TEST_F(Metal, ExhaustedMemoryIsAnError) {
  const Device device = Device::open("metal");
  EXPECT_EQ(refusal([&] { Buffer(device, 1 << 30); }, ANYATTN_OUT_OF_MEMORY),
            "this Metal device cannot allocate 1073741824 bytes; its buffers hold at most 268435456");
  conditions.has_memory = false;
  EXPECT_EQ(refusal([&] { Buffer(device, 256); }, ANYATTN_OUT_OF_MEMORY), "Metal failed while allocating 256 bytes");
}

TEST_F(Metal, TimedRunsGiveTheResultAndNothingLeaks) {
  const int before = mock::live_objects();
  {
    const Problem problem(Engine().adopted(), kSmall);
    const Plan plan = problem.plan(Pass::forward);
    EXPECT_GT(plan.time(problem.operands, Workspace(problem.device, plan).launch(), 2), 0);
    EXPECT_EQ(problem.faults(Pass::forward), "");
  }
  EXPECT_EQ(mock::live_objects(), before);
}

TEST_F(Metal, ALargerGpuGetsMoreSplitsOfALongCache) {
  const auto workspace_on = [](const char* name) {
    conditions.name = name;
    const testkit::Case spec{.name = "long", .sizes = {1, 1, 1, 16384}, .dtype = DType::f16};
    return Problem(Engine().adopted(), spec).plan(Pass::forward).workspace_bytes();
  };
  const auto max = workspace_on("Apple M2 Max");
  EXPECT_GT(max, workspace_on("Apple M2"));
  EXPECT_GT(workspace_on("Apple M2 Ultra"), max);
}

TEST_F(Metal, RefusesAnEnginesUnfitObjects) {
  const Engine engine;
  const Device device = engine.adopted();
  EXPECT_EQ(refusal([&] { std::ignore = engine.buffer_for(device, 20); }),
            "buffer has 20 bytes, but must have a multiple of 16");
  EXPECT_EQ(refusal([&] { std::ignore = Engine().buffer_for(device, 16); }), "buffer belongs to another MTLDevice");
  void* hidden = engine.buffer_for(device, 16, kPrivateStorage);
  char byte = 0;
  EXPECT_EQ(refusal([&] { check(anyattn_buffer_download(device.c(), hidden, 0, &byte, 1)); }),
            "the host cannot copy to or from a Metal buffer whose storage mode is not shared");
  anyattn_buffer_free(device.c(), hidden);
}

}  // namespace
}  // namespace anyattn::tests
