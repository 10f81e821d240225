#include <algorithm>
#include <deque>
#include <exception>
#include <optional>
#include <utility>

#include "drivers/metal/pipelines.hpp"

namespace anyattn::drivers::metal {
namespace {

void release(MTL::Buffer* buffer) { buffer->release(); }

class EncoderStream final : public Stream {
 public:
  EncoderStream(const Pipelines& pipelines, MTL::ComputeCommandEncoder* encoder)
      : pipelines_(pipelines), encoder_(NS::RetainPtr(encoder)) {}

  void record(const Command& command) override {
    const Pool pool;
    if (!command.may_overlap && encoder_->dispatchType() == MTL::DispatchTypeConcurrent) {
      encoder_->memoryBarrier(MTL::BarrierScopeBuffers);
    }
    pipelines_.encode(command, encoder_.get());
    for (const Binding& binding : command.bindings) kept_.push_back(binding.memory);
  }

 private:
  const Pipelines& pipelines_;
  Owned<MTL::ComputeCommandEncoder> encoder_;
  std::vector<Memory> kept_;  // The engine's command buffer may hold no references.
};

// Commands go in order because an encoder is serial, and Metal tracks hazards between the command buffers of a queue.
class MetalDriver final : public Driver {
 public:
  explicit MetalDriver(Owned<MTL::CommandQueue> queue) : queue_(std::move(queue)), pipelines_(device()) {}

  // Command buffers hold their own references to what they use, so there is no need to wait.
  ~MetalDriver() override {
    const Pool pool;
    if (encoder_) encoder_->endEncoding();
  }

  Memory allocate(uint64_t bytes) override {
    const Pool pool;
    if (const uint64_t most = device()->maxBufferLength(); bytes > most) {
      throw core::Error(
          ANYATTN_OUT_OF_MEMORY,
          fmt::format("this Metal device cannot allocate {} bytes; its buffers hold at most {}", bytes, most));
    }
    retire(false);
    MTL::Buffer* buffer = device()->newBuffer(bytes, MTL::ResourceStorageModeShared);
    if (buffer == nullptr) throw failure(fmt::format("allocating {} bytes", bytes), nullptr, ANYATTN_OUT_OF_MEMORY);
    return {buffer, release};
  }

  void upload(const Binding& to, const std::byte* host) override {
    std::copy_n(host, to.bytes, settled_address_of(to));
  }

  void download(const Binding& from, std::byte* host) override {
    std::copy_n(settled_address_of(from), from.bytes, host);
  }

  void compile(const Pipeline& pipeline) override {
    const Pool pool;
    pipelines_.compile(pipeline);
  }

  void record(const Command& command) override {
    const Pool pool;
    if (!encoder_) {
      open_ = new_command_buffer();
      encoder_ = NS::RetainPtr(open_->computeCommandEncoder());
      if (!encoder_) throw failure("making a command encoder", nullptr);
    }
    pipelines_.encode(command, encoder_.get());
  }

  void submit() override {
    if (!encoder_) return;
    const Pool pool;
    encoder_->endEncoding();
    encoder_.reset();
    open_->commit();
    in_flight_.push_back(std::move(open_));
  }

  void wait() override {
    const Pool pool;
    submit();
    retire(true);
    if (exhaustion_) std::rethrow_exception(std::exchange(exhaustion_, nullptr));
  }

  double time(const std::function<void()>& work) override {
    wait();
    busy_.reset();
    work();
    wait();
    return busy_ ? busy_->end - busy_->start : 0;
  }

  Binding adopted_buffer(void* buffer) const override {
    const Pool pool;
    auto* given = static_cast<MTL::Buffer*>(buffer);
    if (given->device() != device()) core::refuse("buffer belongs to another MTLDevice");
    return {Memory(given->retain(), release), 0, given->length()};
  }

  std::unique_ptr<Stream> adopted_stream(void* encoder) const override {
    const Pool pool;
    auto* given = static_cast<MTL::ComputeCommandEncoder*>(encoder);
    if (given->device() != device()) core::refuse("encoder belongs to another MTLDevice");
    return std::make_unique<EncoderStream>(pipelines_, given);
  }

 private:
  // These are seconds on the host's clock, as the GPU reports them.
  struct Span {
    double start = 0;
    double end = 0;
  };

  [[nodiscard]] MTL::Device* device() const { return queue_->device(); }

  // The host may touch shared memory only while the GPU does not.
  std::byte* settled_address_of(const Binding& binding) {
    const Pool pool;
    MTL::Buffer* buffer = handle_of(binding);
    if (buffer->storageMode() != MTL::StorageModeShared) {
      core::refuse("the host cannot copy to or from a Metal buffer whose storage mode is not shared");
    }
    wait();
    return static_cast<std::byte*>(buffer->contents()) + binding.offset;
  }

  // Blocks while the queue has its fill of unfinished command buffers.
  Owned<MTL::CommandBuffer> new_command_buffer() {
    retire(false);
    auto commands = NS::RetainPtr(queue_->commandBuffer());
    if (!commands) throw failure("making a command buffer", nullptr);
    return commands;
  }

  // Work that lacked memory harms only its own results, so the next wait reports it, which no result can pass.
  // After any other failure nothing is known of what the buffers hold, so it stays.
  void retire(bool must_wait) {
    for (; !failure_ && !in_flight_.empty(); in_flight_.pop_front()) {
      MTL::CommandBuffer* commands = in_flight_.front().get();
      if (must_wait) commands->waitUntilCompleted();
      const MTL::CommandBufferStatus status = commands->status();
      if (status == MTL::CommandBufferStatusCompleted) {
        commands->waitUntilCompleted();  // Metal promises the times only after this call.
        const Span span{commands->GPUStartTime(), commands->GPUEndTime()};
        busy_ = busy_ ? Span{std::min(busy_->start, span.start), std::max(busy_->end, span.end)} : span;
      } else if (status == MTL::CommandBufferStatusError) {
        const NS::Error* error = commands->error();
        if (error != nullptr && error->code() == NS::Integer{MTL::CommandBufferErrorOutOfMemory}) {
          exhaustion_ = std::make_exception_ptr(failure("running work", error, ANYATTN_OUT_OF_MEMORY));
        } else {
          failure_ = std::make_exception_ptr(failure("running work", error));
        }
      } else {
        break;
      }
    }
    if (failure_) std::rethrow_exception(failure_);
  }

  Owned<MTL::CommandQueue> queue_;
  Pipelines pipelines_;
  Owned<MTL::CommandBuffer> open_;
  Owned<MTL::ComputeCommandEncoder> encoder_;
  std::deque<Owned<MTL::CommandBuffer>> in_flight_;
  std::optional<Span> busy_;       // It covers the work since the clock was last started.
  std::exception_ptr exhaustion_;  // This lack of memory has not yet been reported.
  std::exception_ptr failure_;
};

}  // namespace

std::unique_ptr<Driver> open(Owned<MTL::CommandQueue> queue) {
  const Pool pool;
  return std::make_unique<MetalDriver>(std::move(queue));
}

}  // namespace anyattn::drivers::metal
