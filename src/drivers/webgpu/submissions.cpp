#include "drivers/webgpu/submissions.hpp"

#include <cstring>

namespace anyattn::drivers::webgpu {
namespace {

constexpr size_t kMaxSubmissionsInFlight = 64;
constexpr uint64_t kCounterBytes = sizeof(uint32_t);

constexpr Program kAdvance{.name = "Advance", .threads = 1, .wgsl = R"(
  @binding(0) @group(0) var<storage, read_write> counter: u32;
  @binding(8) @group(0) var<uniform> serial: u32;

  @compute @workgroup_size(1)
  fn main() {
    if (counter + 1 == serial) { counter = serial; }
  })"};

}  // namespace

Submissions::Submissions(const Context& context, Pipelines& pipelines)
    : context_(context),
      pipelines_(pipelines),
      serial_(context.create_buffer(kUniformBytes, WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst)),
      counter_(context.create_buffer(kCounterBytes, WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc)),
      counter_for_host_(context.create_buffer(kCounterBytes, WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst)) {
  pipelines.compile({&kAdvance});
}

// wgpu gives each pass a Metal command buffer of its own, so the counter's dispatch must be in the same pass.
void Submissions::encode(WGPUCommandEncoder encoder, const Pass& pass) const {
  const Api& api = context_.api;
  const WGPUComputePassDescriptor descriptor{.timestampWrites = pass.stamps};
  const auto open =
      own(api.wgpuCommandEncoderBeginComputePass(encoder, &descriptor), api.wgpuComputePassEncoderRelease);
  if (pass.encode) pass.encode(open.get());
  const Command advance{.pipeline = {&kAdvance}, .bindings = {Binding{counter_, 0, kCounterBytes}}, .groups = 1};
  pipelines_.encode(open.get(), advance, serial_.get(), 0);
  api.wgpuComputePassEncoderEnd(open.get());
}

void Submissions::submit(const Pass& pass, const std::function<void(WGPUCommandEncoder)>& encode_copies) {
  const Api& api = context_.api;
  context_.guarded([&] {
    const uint32_t serial = submitted_ + 1;
    context_.write(serial_.get(), 0, std::as_bytes(std::span(&serial, 1)));
    Owned<WGPUCommandBuffer> commands;
    context_.checked("recording commands", [&] {
      const auto encoder =
          own(api.wgpuDeviceCreateCommandEncoder(context_.device(), nullptr), api.wgpuCommandEncoderRelease);
      encode(encoder.get(), pass);
      if (encode_copies) encode_copies(encoder.get());
      api.wgpuCommandEncoderCopyBufferToBuffer(encoder.get(), counter_.get(), 0, counter_for_host_.get(), 0,
                                               kCounterBytes);
      commands = own(api.wgpuCommandEncoderFinish(encoder.get(), nullptr), api.wgpuCommandBufferRelease);
    });
    context_.require_alive();  // A loss that is known already need not cost a panic.
    if (in_flight_.size() == kMaxSubmissionsInFlight) {
      api.wgpuDevicePoll(context_.device(), 1, &in_flight_.front());
      in_flight_.pop_front();
    }
    WGPUCommandBuffer handle = commands.get();
    const WGPUSubmissionIndex index = api.wgpuQueueSubmitForIndex(context_.queue(), 1, &handle);
    submitted_ = serial;
    in_flight_.push_back(index);
  });
}

void Submissions::wait() {
  context_.guarded([&] {
    context_.require_alive();
    context_.api.wgpuDevicePoll(context_.device(), 1, nullptr);
    if (in_flight_.empty()) return;
    uint32_t completed = 0;
    context_.read(counter_for_host_.get(), kCounterBytes,
                  [&](const std::byte* mapped) { std::memcpy(&completed, mapped, kCounterBytes); });
    if (completed != submitted_) {
      context_.lose(": it did not finish some work, which the system may have aborted for lack of time or memory");
    }
    in_flight_.clear();
  });
}

}  // namespace anyattn::drivers::webgpu
