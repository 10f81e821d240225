#pragma once

#include <map>

#include "drivers/metal/objects.hpp"

namespace anyattn::drivers::metal {

// This holds the programs that Metal has compiled from source for one device. Calls need a Pool.
class Pipelines {
 public:
  explicit Pipelines(MTL::Device* device);

  void compile(const Pipeline& pipeline);
  void encode(const Command& command, MTL::ComputeCommandEncoder* encoder) const;

 private:
  MTL::Library* library_of(const Program& program);

  MTL::Device* device_;
  Owned<MTL::Buffer> placeholder_;  // Metal's validation wants a buffer for each that a function declares.
  std::map<const Program*, Owned<MTL::Library>> libraries_;
  std::map<Pipeline, Owned<MTL::ComputePipelineState>> states_;
};

}  // namespace anyattn::drivers::metal
