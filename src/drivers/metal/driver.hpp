#pragma once

#include <deque>
#include <exception>
#include <optional>

#include "drivers/metal/pipelines.hpp"

namespace anyattn::drivers::metal {

// Commands go in order because an encoder is serial, and Metal tracks hazards between the command buffers of a queue.
class MetalDriver final : public Driver {
 public:
  explicit MetalDriver(Owned<MTL::CommandQueue> queue);
  ~MetalDriver() override;

  std::shared_ptr<Memory> allocate(uint64_t bytes) override;
  void upload(const Binding& to, const std::byte* host) override;
  void download(const Binding& from, std::byte* host) override;

  void compile(const Pipeline& pipeline) override;
  void record(const Command& command) override;
  void submit() override;
  void wait() override;
  double time(const std::function<void()>& work) override;

  [[nodiscard]] MTL::Device* device() const { return queue_->device(); }
  [[nodiscard]] const Pipelines& pipelines() const { return pipelines_; }

 private:
  // These are seconds on the host's clock, as the GPU reports them.
  struct Span {
    double start = 0;
    double end = 0;
  };

  Owned<MTL::CommandBuffer> new_command_buffer();
  std::byte* settled_address_of(const Binding& binding);
  void retire(bool must_wait);

  Owned<MTL::CommandQueue> queue_;
  Pipelines pipelines_;
  Owned<MTL::CommandBuffer> open_;
  Owned<MTL::ComputeCommandEncoder> encoder_;
  std::deque<Owned<MTL::CommandBuffer>> in_flight_;
  std::optional<Span> busy_;       // It covers the work since the clock was last started.
  std::exception_ptr exhaustion_;  // This lack of memory has not yet been reported.
  std::exception_ptr failure_;
};

}  // namespace anyattn::drivers::metal
