#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "core/rounding.hpp"
#include "drivers/webgpu/submissions.hpp"

namespace anyattn::drivers::webgpu {
namespace {

constexpr size_t kMaxDispatchesPerSubmission = 256;
constexpr uint64_t kStagingBytes = 8 << 20;
constexpr uint64_t kWordBytes = 4;
constexpr uint64_t kClockBytes = 2 * sizeof(uint64_t);
constexpr WGPUBufferUsage kStorage = WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst;

class WebgpuDriver final : public Driver {
 public:
  WebgpuDriver(const Api& api, Owned<WGPUDevice> device)
      : context_(api, std::move(device)),
        host_uniforms_(kMaxDispatchesPerSubmission * kUniformBytes),
        uniforms_(context_.create_buffer(host_uniforms_.size(), WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst)) {}

  Memory allocate(uint64_t bytes) override {
    if (const uint64_t most = limits_of(api(), context_.device()).maxBufferSize; bytes > most) {
      throw core::Error(
          ANYATTN_OUT_OF_MEMORY,
          fmt::format("this WebGPU device cannot allocate {} bytes; its buffers hold at most {}", bytes, most));
    }
    Owned<WGPUBuffer> buffer;
    context_.guarded([&] {
      context_.require_alive();
      buffer = context_.create_buffer(bytes, kStorage);
    });
    return buffer;
  }

  // These two copy any range of bytes, although the device itself copies only whole words.
  void upload(const Binding& to, const std::byte* host) override {
    context_.guarded([&] {
      submit();
      for (uint64_t done = 0; done < to.bytes;) {
        const uint64_t offset = to.offset + done;
        const uint64_t skipped = offset % kWordBytes;
        uint64_t bytes = std::min(kStagingBytes, to.bytes - done);
        if (skipped == 0 && bytes >= kWordBytes) {
          bytes -= bytes % kWordBytes;
          context_.write(handle_of(to), offset, {host + done, bytes});
        } else {
          bytes = std::min(bytes, kWordBytes - skipped);
          std::array<std::byte, kWordBytes> word{};
          download({to.memory, offset - skipped, kWordBytes}, word.data());
          std::copy_n(host + done, bytes, word.begin() + skipped);
          context_.write(handle_of(to), offset - skipped, word);
        }
        submissions_.submit({});
        submissions_.wait();
        done += bytes;
      }
    });
  }

  void download(const Binding& from, std::byte* host) override {
    context_.guarded([&] {
      submit();
      if (!staging_)
        staging_ = context_.create_buffer(kStagingBytes, WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst);
      for (uint64_t done = 0; done < from.bytes;) {
        const uint64_t offset = from.offset + done;
        const uint64_t skipped = offset % kWordBytes;
        const uint64_t bytes = std::min(kStagingBytes - skipped, from.bytes - done);
        const uint64_t whole = round_up(skipped + bytes, kWordBytes);
        submissions_.submit({}, [&](WGPUCommandEncoder encoder) {
          api().wgpuCommandEncoderCopyBufferToBuffer(encoder, handle_of(from), offset - skipped, staging_.get(), 0,
                                                     whole);
        });
        submissions_.wait();
        context_.read(staging_.get(), whole,
                      [&](const std::byte* mapped) { std::copy_n(mapped + skipped, bytes, host + done); });
        done += bytes;
      }
    });
  }

  void compile(const Pipeline& pipeline) override { pipelines_.compile(pipeline); }

  void record(const Command& command) override {
    for (Command& each : aliasing_.resolved(command)) {
      std::ranges::copy(std::exchange(each.uniforms, {}), &host_uniforms_[recorded_.size() * kUniformBytes]);
      recorded_.push_back(std::move(each));
      if (recorded_.size() == kMaxDispatchesPerSubmission) submit();
    }
  }

  // One write and one pass serve all the dispatches. The write is queued too, so earlier work keeps its own uniforms.
  void submit() override {
    if (recorded_.empty()) return;
    const std::vector<Command> commands = std::exchange(recorded_, {});
    const auto encode = [&](WGPUComputePassEncoder pass) {
      for (size_t index = 0; index < commands.size(); ++index) {
        pipelines_.encode(pass, commands[index], uniforms_.get(), index * kUniformBytes);
      }
    };
    context_.guarded([&] {
      context_.write(uniforms_.get(), 0, std::span(host_uniforms_).first(commands.size() * kUniformBytes));
      submissions_.submit({encode, stamps_.querySet == nullptr ? nullptr : &stamps_});
    });
    stamps_.beginningOfPassWriteIndex = WGPU_QUERY_SET_INDEX_UNDEFINED;
  }

  void wait() override {
    context_.guarded([&] {
      submit();
      submissions_.wait();
    });
  }

  // The first pass stamps its beginning, and each pass its end.
  double time(const std::function<void()>& work) override {
    if (api().wgpuDeviceHasFeature(context_.device(), WGPUFeatureName_TimestampQuery) == 0) {
      throw core::Error(ANYATTN_UNSUPPORTED, "this WebGPU device has no clock: it lacks the feature timestamp-query");
    }
    const auto clock = context_.create(api().wgpuDeviceCreateQuerySet, api().wgpuQuerySetRelease,
                                       {.type = WGPUQueryType_Timestamp, .count = 2}, "making a query set");
    submit();
    stamps_ = {.querySet = clock.get(), .beginningOfPassWriteIndex = 0, .endOfPassWriteIndex = 1};
    try {
      work();
      wait();
    } catch (...) {
      stamps_ = {};
      throw;
    }
    const bool has_run = std::exchange(stamps_, {}).beginningOfPassWriteIndex != 0;
    return has_run ? seconds_on(clock.get()) : 0;
  }

  Binding adopted_buffer(void* buffer) const override {
    auto* given = static_cast<WGPUBuffer>(buffer);
    if ((api().wgpuBufferGetUsage(given) & WGPUBufferUsage_Storage) == 0)
      core::refuse("buffer lacks the usage Storage");
    api().wgpuBufferAddRef(given);
    return {own(given, api().wgpuBufferRelease), 0, api().wgpuBufferGetSize(given)};
  }

 private:
  [[nodiscard]] const Api& api() const { return context_.api; }

  double seconds_on(WGPUQuerySet clock) {
    const auto resolved = context_.create_buffer(kClockBytes, WGPUBufferUsage_QueryResolve | WGPUBufferUsage_CopySrc);
    submissions_.submit({}, [&](WGPUCommandEncoder encoder) {
      api().wgpuCommandEncoderResolveQuerySet(encoder, clock, 0, 2, resolved.get(), 0);
    });
    std::array<uint64_t, 2> ticks{};
    download({resolved, 0, kClockBytes}, reinterpret_cast<std::byte*>(ticks.data()));
    return static_cast<double>(ticks[1] - ticks[0]) * api().wgpuQueueGetTimestampPeriod(context_.queue()) * 1e-9;
  }

  Context context_;
  Pipelines pipelines_{context_};
  Submissions submissions_{context_, pipelines_};
  Aliasing aliasing_{*this};
  std::vector<std::byte> host_uniforms_;
  Owned<WGPUBuffer> uniforms_;
  Owned<WGPUBuffer> staging_;  // It is made late, since an engine that hands over its own buffers may never need it.
  std::vector<Command> recorded_;  // Their uniforms are in host_uniforms_.
  WGPUComputePassTimestampWrites stamps_{};
};

}  // namespace

std::unique_ptr<Driver> open(const Api& api, Owned<WGPUDevice> device) {
  return std::make_unique<WebgpuDriver>(api, std::move(device));
}

}  // namespace anyattn::drivers::webgpu
