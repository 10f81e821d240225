#include "drivers/metal/driver.hpp"

#include <algorithm>

namespace anyattn::drivers::metal {

MetalDriver::MetalDriver(Owned<MTL::CommandQueue> queue) : queue_(std::move(queue)), pipelines_(device()) {}

// Command buffers hold their own references to what they use, so there is no need to wait.
MetalDriver::~MetalDriver() {
  const Pool pool;
  if (encoder_) encoder_->endEncoding();
}

std::shared_ptr<Memory> MetalDriver::allocate(uint64_t bytes) {
  const Pool pool;
  if (const uint64_t most = device()->maxBufferLength(); bytes > most) {
    throw core::Error(
        ANYATTN_OUT_OF_MEMORY,
        fmt::format("this Metal device cannot allocate {} bytes; its buffers hold at most {}", bytes, most));
  }
  retire(false);
  auto buffer = NS::TransferPtr(device()->newBuffer(bytes, MTL::ResourceStorageModeShared));
  if (!buffer) throw failure(fmt::format("allocating {} bytes", bytes), nullptr, ANYATTN_OUT_OF_MEMORY);
  return std::make_shared<Buffer>(std::move(buffer));
}

// The host may touch shared memory only while the GPU does not.
std::byte* MetalDriver::settled_address_of(const Binding& binding) {
  const Pool pool;
  MTL::Buffer* buffer = handle_of(*binding.memory);
  if (buffer->storageMode() != MTL::StorageModeShared) {
    core::refuse("the host cannot copy to or from a Metal buffer whose storage mode is not shared");
  }
  wait();
  return static_cast<std::byte*>(buffer->contents()) + binding.offset;
}

void MetalDriver::upload(const Binding& to, const std::byte* host) {
  std::copy_n(host, to.bytes, settled_address_of(to));
}

void MetalDriver::download(const Binding& from, std::byte* host) {
  std::copy_n(settled_address_of(from), from.bytes, host);
}

void MetalDriver::compile(const Pipeline& pipeline) {
  const Pool pool;
  pipelines_.compile(pipeline);
}

// Blocks while the queue has its fill of unfinished command buffers.
Owned<MTL::CommandBuffer> MetalDriver::new_command_buffer() {
  retire(false);
  auto commands = NS::RetainPtr(queue_->commandBuffer());
  if (!commands) throw failure("making a command buffer", nullptr);
  return commands;
}

void MetalDriver::record(const Command& command) {
  const Pool pool;
  if (!encoder_) {
    open_ = new_command_buffer();
    encoder_ = NS::RetainPtr(open_->computeCommandEncoder());
    if (!encoder_) throw failure("making a command encoder", nullptr);
  }
  pipelines_.encode(command, encoder_.get());
}

void MetalDriver::submit() {
  if (!encoder_) return;
  const Pool pool;
  encoder_->endEncoding();
  encoder_.reset();
  open_->commit();
  in_flight_.push_back(std::move(open_));
}

void MetalDriver::wait() {
  const Pool pool;
  submit();
  retire(true);
  if (exhaustion_) std::rethrow_exception(std::exchange(exhaustion_, nullptr));
}

// Work that lacked memory harms only its own results, so the next wait reports it, which no result can pass.
// After any other failure nothing is known of what the buffers hold, so it stays.
void MetalDriver::retire(bool must_wait) {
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

double MetalDriver::time(const std::function<void()>& work) {
  wait();
  busy_.reset();
  work();
  wait();
  return busy_ ? busy_->end - busy_->start : 0;
}

}  // namespace anyattn::drivers::metal
