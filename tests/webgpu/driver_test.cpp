// These tests cover copies, the clock, an engine's own objects, and failures.
#include <anyattn/webgpu.h>
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <wgpu.h>

#include <csignal>
#include <numeric>
#include <thread>

#include "tests/api/support.hpp"
#include "tests/lavapipe.hpp"
#include "tests/sample.hpp"
#include "tests/webgpu/shared_buffers.hpp"

namespace anyattn::tests {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

constexpr WGPUCallbackMode kAtOnce = WGPUCallbackMode_AllowSpontaneous;
const testkit::Case kSmall{.name = "small", .sizes = {.heads = 2, .q_len = 70}};

// This is an engine's device, from the copy of wgpu-native that this program links.
class Engine {
 public:
  Engine() {
    const WGPUInstanceExtras extras{.chain = {.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras)},
                                    .backends = WGPUInstanceBackend_Primary};
    const WGPUInstanceDescriptor descriptor{.nextInChain = &extras.chain};
    const std::shared_ptr<WGPUInstanceImpl> instance(wgpuCreateInstance(&descriptor), wgpuInstanceRelease);
    const auto keep = []<class Status, class Handle>(Status, Handle made, WGPUStringView, void* to, void*) {
      *static_cast<Handle*>(to) = made;
    };
    WGPUAdapter adapter = nullptr;
    wgpuInstanceRequestAdapter(instance.get(), nullptr,
                               {.mode = kAtOnce, .callback = keep, .userdata1 = static_cast<void*>(&adapter)});
    const WGPUDeviceDescriptor quiet{
        .deviceLostCallbackInfo = {
            .mode = kAtOnce, .callback = [](const WGPUDevice*, WGPUDeviceLostReason, WGPUStringView, void*, void*) {}}};
    WGPUDevice made = nullptr;
    wgpuAdapterRequestDevice(adapter, &quiet,
                             {.mode = kAtOnce, .callback = keep, .userdata1 = static_cast<void*>(&made)});
    wgpuAdapterRelease(adapter);
    device = {made, wgpuDeviceRelease};
  }

  [[nodiscard]] Device adopted(void* (*find_function)(const char*) = nullptr) const {
    const anyattn_webgpu_engine engine{sizeof engine, device.get(), find_function};
    anyattn_device* handle = nullptr;
    check(anyattn_webgpu_device_adopt(&engine, &handle));
    return Device(handle);
  }

  [[nodiscard]] std::string refusal_of_buffer(const Device& by, WGPUBufferUsage usage, uint64_t bytes) const {
    const WGPUBufferDescriptor descriptor{.usage = usage, .size = bytes};
    const std::shared_ptr<WGPUBufferImpl> buffer(wgpuDeviceCreateBuffer(device.get(), &descriptor), wgpuBufferRelease);
    void* handle = nullptr;
    return refusal([&] { check(anyattn_webgpu_buffer_adopt(by.c(), buffer.get(), &handle)); });
  }

  std::shared_ptr<WGPUDeviceImpl> device;
};

// An engine's copy of wgpu-native does this in place of a function, while `is_planted` is set.
template <auto kReal, auto kFault>
struct Planted {
  template <class Result, class... Arguments>
  static void* stand_in_for(Result (* /*real*/)(Arguments...)) {
    return reinterpret_cast<void*>(
        +[](Arguments... arguments) -> Result { return is_planted ? kFault(arguments...) : kReal(arguments...); });
  }

  static void* find(const char* name) {
    void* found = dlsym(RTLD_DEFAULT, name);
    return found == reinterpret_cast<void*>(kReal) ? stand_in_for(kReal) : found;
  }

  static inline bool is_planted = false;
};

// Plants the fault for one upload, which must fail, as must all that follows. Gives the message.
template <auto kReal, auto kFault>
std::string loss_by(const Engine& engine = {}) {
  using Fault = Planted<kReal, kFault>;
  const Device device = engine.adopted(Fault::find);
  const Buffer buffer(device, sizeof(int));
  int value = 7;
  buffer.upload(&value, sizeof value);
  Fault::is_planted = true;
  const std::string message = refusal([&] { buffer.upload(&value, sizeof value); }, ANYATTN_DEVICE_ERROR);
  Fault::is_planted = false;
  EXPECT_EQ(refusal([&] { buffer.download(&value, sizeof value); }, ANYATTN_DEVICE_ERROR), message);
  EXPECT_EQ(refusal([&] { device.synchronize(); }, ANYATTN_DEVICE_ERROR), message);
  EXPECT_EQ(refusal([&] { Buffer(device, 16); }, ANYATTN_DEVICE_ERROR), message);
  return message;
}

class Webgpu : public testing::Test {
 protected:
  void SetUp() override {
    const std::string reason = refusal([] { Device::open("webgpu"); }, ANYATTN_DEVICE_UNAVAILABLE);
    if (reason == "the call succeeded") return;
    ASSERT_FALSE(has_lavapipe()) << reason;
    GTEST_SKIP() << reason;
  }
};

// A new pipeline takes lavapipe seconds, so this sample keeps to one dtype and the narrow programs, and has one case
// each of a quantised cache, key_indices and a mixed batch.
TEST_F(Webgpu, AFewPipelinesConform) {
  std::vector<testkit::Case> cases = small_cases(4);
  std::erase_if(cases, [](const testkit::Case& spec) {
    const bool has_other_formats = spec.k_encoding() != DType::f16 || spec.v_encoding() != DType::f16;
    if ((spec.is_attention() && has_other_formats) || spec.top_k || spec.name.starts_with("mixed/")) return true;
    return spec.dtype != DType::f16 || spec.f32_q || spec.f32_out ||
           std::max(spec.sizes.head_dim, spec.sizes.value_dim) > 64;
  });
  testkit::Case serving{.name = "serving", .sizes = {1, 2, 2, 90}, .dtype = DType::f16};
  cases.push_back(testkit::quantised(serving, Format::q4_0, Format::q8_0));
  cases.push_back(testkit::varlen(serving, {1, 70}, {200, 80}));
  serving.top_k = testkit::TopK{};
  cases.push_back(serving);
  expect_conformance(Device::open("webgpu"), cases);
}

TEST_F(Webgpu, DISABLED_ASampleConforms) { expect_conformance(Device::open("webgpu"), small_cases(11)); }

TEST_F(Webgpu, OperandsMayShareABuffer) {
  const Device device = Device::open("webgpu");
  for (const int length : {2, 40}) {
    webgpu_test::expect_self_attention(device, length);
    webgpu_test::expect_fused_operands(device, length, Pass::forward);
  }
  webgpu_test::expect_fused_operands(device, 40, Pass::backward);
}

TEST_F(Webgpu, CopiesAnyBytesAndNoOthers) {
  constexpr size_t kBytes = (8 << 20) + 29;  // This is more than is staged at once.
  std::vector<uint8_t> expected(kBytes, 0xee);
  std::vector<uint8_t> given(kBytes);
  std::iota(given.begin(), given.end(), 0);
  const Buffer buffer(Device::open("webgpu"), kBytes);
  buffer.upload(expected.data(), kBytes);
  for (const auto& [offset, bytes] : {std::pair<size_t, size_t>{1, 2}, {6, 9}, {17, kBytes - 18}}) {
    buffer.upload(given.data(), bytes, offset);
    std::copy_n(given.data(), bytes, &expected[offset]);
    std::vector<uint8_t> found(kBytes - 1);
    buffer.download(found.data(), found.size(), 1);
    EXPECT_TRUE(std::equal(found.begin(), found.end(), &expected[1])) << bytes << " bytes at " << offset;
  }
}

TEST_F(Webgpu, TimedRunsGiveTheResult) {
  const Problem problem(Device::open("webgpu"), kSmall);
  const Plan plan = problem.plan(Pass::forward);
  const double seconds = plan.time(problem.operands, Workspace(problem.device, plan).launch(), 2);
  EXPECT_GT(seconds, 0);
  EXPECT_EQ(problem.faults(Pass::forward), "");
}

TEST_F(Webgpu, TooLargeABufferIsRefusedAndTheDeviceGoesOn) {
  const Device device = Engine().adopted();
  EXPECT_EQ(refusal([&] { Buffer(device, 1 << 30); }, ANYATTN_OUT_OF_MEMORY),
            "this WebGPU device cannot allocate 1073741824 bytes; its buffers hold at most 268435456");
  const std::vector<float> values{1, 2, 3};
  EXPECT_EQ(Tensor::from_host(device, values, {3}).to_host(), values);
}

// Lavapipe never runs out, so the report is planted.
TEST_F(Webgpu, ExhaustedMemoryIsAnErrorAndTheDeviceGoesOn) {
  static int reports = 0;
  static bool as_wgpu_native = false;  // It reports a validation error, in the second of the two scopes.
  static const auto pop_error = [](WGPUDevice device, WGPUPopErrorScopeCallbackInfo info) {
    const WGPUFuture future = wgpuDevicePopErrorScope(device, info);
    if (reports == 0) return future;
    --reports;
    if (reports == 0) {
      const WGPUErrorType type = as_wgpu_native ? WGPUErrorType_Validation : WGPUErrorType_OutOfMemory;
      const std::string_view message = as_wgpu_native ? "In wgpuDeviceCreateBuffer Not enough memory left." : "";
      info.callback(WGPUPopErrorScopeStatus_Success, type, {message.data(), message.size()}, info.userdata1,
                    info.userdata2);
    }
    return future;
  };
  static const auto create_buffer = [](WGPUDevice device, const WGPUBufferDescriptor* descriptor) {
    if (descriptor->size == 4096) reports = as_wgpu_native ? 2 : 1;
    return wgpuDeviceCreateBuffer(device, descriptor);
  };
  const Device device = Engine().adopted([](const char* name) {
    if (std::string_view(name) == "wgpuDevicePopErrorScope") return reinterpret_cast<void*>(+pop_error);
    if (std::string_view(name) == "wgpuDeviceCreateBuffer") return reinterpret_cast<void*>(+create_buffer);
    return dlsym(RTLD_DEFAULT, name);
  });
  for (const bool form : {false, true}) {
    as_wgpu_native = form;
    EXPECT_EQ(refusal([&] { Buffer(device, 4096); }, ANYATTN_OUT_OF_MEMORY),
              "WebGPU ran out of memory while allocating 4096 bytes");
  }
  const std::vector<float> values{1, 2, 3};
  EXPECT_EQ(Tensor::from_host(device, values, {3}).to_host(), values);
}

TEST_F(Webgpu, ALostDeviceIsAnError) {
  const Engine engine;
  const Problem problem(engine.adopted(), kSmall);
  problem.run(Pass::forward);
  ASSERT_EQ(problem.faults(Pass::forward), "");
  wgpuDeviceDestroy(engine.device.get());
  for (const auto& call : std::vector<std::function<void()>>{
           [&] { problem.run(Pass::forward); }, [&] { problem.run(Pass::backward); },
           [&] { problem.clear(Pass::forward); }, [&] { std::ignore = problem.q.to_host(); },
           [&] { problem.device.synchronize(); }, [&] { Buffer(problem.device, 16); }}) {
    EXPECT_THAT(refusal(call, ANYATTN_DEVICE_ERROR), AllOf(HasSubstr("device is lost"), Not(StartsWith("status"))));
  }
}

// These are wgpu-native's own panics. The first comes from a device that is lost between our check and the submission.
// A wait cannot be made to find a loss on lavapipe, but one for a submission that never was fails in the same place.
TEST_F(Webgpu, APanicInWgpuNativeIsALostDevice) {
  static WGPUDevice doomed = nullptr;
  constexpr auto kSubmit = [](WGPUQueue queue, size_t count, const WGPUCommandBuffer* commands) {
    wgpuDeviceDestroy(doomed);
    return wgpuQueueSubmitForIndex(queue, count, commands);
  };
  constexpr auto kPoll = [](WGPUDevice device, WGPUBool wait, const WGPUSubmissionIndex*) {
    const WGPUSubmissionIndex never = UINT32_MAX;
    return wgpuDevicePoll(device, wait, &never);
  };
  const Engine engine;
  doomed = engine.device.get();
  const std::string expected = "the WebGPU device is lost: wgpu-native has printed the cause";
  EXPECT_EQ((loss_by<wgpuQueueSubmitForIndex, kSubmit>(engine)), expected);
  EXPECT_EQ((loss_by<wgpuDevicePoll, kPoll>()), expected);

  const std::vector<float> values{1, 2, 3};
  EXPECT_EQ(Tensor::from_host(Engine().adopted(), values, {3}).to_host(), values);
  EXPECT_EQ(std::signal(SIGABRT, SIG_DFL), SIG_DFL);
}

TEST_F(Webgpu, AnotherThreadsAbortStillReachesTheProgramsHandler) {
  constexpr auto kPoll = [](auto... arguments) {
    std::thread(std::abort).join();
    return wgpuDevicePoll(arguments...);
  };
  const auto abort_during_a_wait = [] {
    std::signal(SIGABRT, [](int) { _exit(42); });
    loss_by<wgpuDevicePoll, decltype(kPoll){}>();
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(abort_during_a_wait(), testing::ExitedWithCode(42), "");
}

// Over Metal the writes, the pass and the copies of a submission are command buffers that can each be aborted.
TEST_F(Webgpu, WorkThatSilentlyDidNotRunIsALostDevice) {
  constexpr auto kNothing = [](auto...) {};
  const auto is_reported = StartsWith("the WebGPU device is lost: it did not finish some work");
  EXPECT_THAT((loss_by<wgpuQueueWriteBuffer, kNothing>()), is_reported);
  EXPECT_THAT((loss_by<wgpuComputePassEncoderDispatchWorkgroups, kNothing>()), is_reported);
  EXPECT_THAT((loss_by<wgpuCommandEncoderCopyBufferToBuffer, kNothing>()), is_reported);
}

TEST_F(Webgpu, LaterWorkDoesNotHideWorkThatDidNotRun) {
  using Fault = Planted<wgpuComputePassEncoderDispatchWorkgroups, [](auto...) {}>;
  const Device device = Engine().adopted(Fault::find);
  const Tensor part(device, {1, 1, 1, 4}, DType::f32);
  const Tensor lse(device, {1, 1, 1}, DType::f32);
  const Tensor out(device, part.shape(), DType::f32);
  for (const bool is_aborted : {true, false}) {
    Fault::is_planted = is_aborted;
    merge(device, std::array{Part{part, lse}}, {out, {}});
  }
  EXPECT_THAT(refusal([&] { std::ignore = out.to_host(); }, ANYATTN_DEVICE_ERROR), HasSubstr("did not finish"));
}

TEST_F(Webgpu, RefusesAnEnginesUnfitObjects) {
  const Engine engine;
  const Device device = engine.adopted();
  EXPECT_EQ(engine.refusal_of_buffer(device, WGPUBufferUsage_Uniform, 16), "buffer lacks the usage Storage");
  EXPECT_EQ(engine.refusal_of_buffer(device, WGPUBufferUsage_Storage, 20),
            "buffer has 20 bytes, but must have a multiple of 16");
  EXPECT_THAT(engine.refusal_of_buffer(Device::open("webgpu"), WGPUBufferUsage_Storage, 16),
              HasSubstr("device is webgpu:0, but must be"));
  const auto later_version = [](const char*) { return reinterpret_cast<void*>(+[] { return 29U << 24; }); };
  EXPECT_EQ(refusal([&] { std::ignore = engine.adopted(later_version); }, ANYATTN_DEVICE_UNAVAILABLE),
            "wgpu-native is version 29, but anyattn needs 27");
}

}  // namespace
}  // namespace anyattn::tests
