#pragma once

#include <vector>

#include "drivers/webgpu/aliasing.hpp"
#include "drivers/webgpu/pipelines.hpp"
#include "drivers/webgpu/transfers.hpp"

namespace anyattn::drivers::webgpu {

// Throws if the device, which `name` names, has less than WebGPU's default of something that the programs need.
Capabilities capabilities_of(const WGPULimits& limits, Kind kind, const std::string& name);

class WebgpuDriver final : public Driver {
 public:
  WebgpuDriver(const Api& api, Owned<WGPUDevice> device);

  std::shared_ptr<Memory> allocate(uint64_t bytes) override;
  void upload(const Binding& to, const std::byte* host) override;
  void download(const Binding& from, std::byte* host) override;

  void compile(const Pipeline& pipeline) override { pipelines_.compile(pipeline); }
  void record(const Command& command) override;
  void submit() override;
  void wait() override;
  double time(const std::function<void()>& work) override;

  [[nodiscard]] const Api& api() const { return context_.api; }

 private:
  double seconds_on(WGPUQuerySet clock);

  Context context_;
  Pipelines pipelines_{context_};
  Submissions submissions_{context_, pipelines_};
  Transfers transfers_{context_, submissions_};
  Aliasing aliasing_{*this};
  std::vector<std::byte> host_uniforms_;
  Owned<WGPUBuffer> uniforms_;
  std::vector<Command> recorded_;  // Their uniforms are in host_uniforms_.
  WGPUComputePassTimestampWrites stamps_{};
};

}  // namespace anyattn::drivers::webgpu
