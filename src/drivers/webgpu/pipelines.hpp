#pragma once

#include <map>

#include "drivers/webgpu/context.hpp"

namespace anyattn::drivers::webgpu {

// The programs that are compiled for one device, and the layout of bindings that they share.
class Pipelines {
 public:
  explicit Pipelines(const Context& context);

  void compile(const Pipeline& pipeline);
  [[nodiscard]] WGPUComputePipeline at(const Pipeline& pipeline) const { return compiled_.at(pipeline).get(); }
  [[nodiscard]] Owned<WGPUBindGroup> bind(const Bindings& bindings, WGPUBuffer uniforms, uint64_t uniform_offset) const;

 private:
  const Context& context_;
  Owned<WGPUBindGroupLayout> group_layout_;
  Owned<WGPUPipelineLayout> layout_;
  Owned<WGPUBuffer> placeholders_;  // a group must fill every binding
  std::map<Pipeline, Owned<WGPUComputePipeline>> compiled_;
};

}  // namespace anyattn::drivers::webgpu
