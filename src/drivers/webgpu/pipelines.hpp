#pragma once

#include <map>

#include "drivers/webgpu/aliasing.hpp"
#include "drivers/webgpu/context.hpp"

namespace anyattn::drivers::webgpu {

// This holds the programs that are compiled for one device, each with the layout of the bindings that it declares.
class Pipelines {
 public:
  explicit Pipelines(const Context& context);

  void compile(const Pipeline& pipeline);
  // The command must obey the rules of aliasing.hpp. Its uniforms lie at that offset in `uniforms`.
  void encode(WGPUComputePassEncoder pass, const Command& command, WGPUBuffer uniforms, uint64_t uniform_offset) const;

 private:
  struct Compiled {
    Accesses accesses;
    Owned<WGPUBindGroupLayout> layout;
    Owned<WGPUComputePipeline> handle;
  };

  const Context& context_;
  std::array<Owned<WGPUBuffer>, kStorageBindings> placeholders_;  // A bind group must fill every binding of its layout.
  std::map<Pipeline, Compiled> compiled_;
};

}  // namespace anyattn::drivers::webgpu
