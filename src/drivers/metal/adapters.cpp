// This file lists the system's devices, and wraps an engine's own objects.
#include "drivers/metal/driver.hpp"
#include "drivers/metal/interop.hpp"

namespace anyattn::drivers {
namespace metal {
namespace {

constexpr uint32_t kAppleSimdWidth = 32;

Capabilities capabilities_of(MTL::Device* device) {
  Capabilities capabilities{.kind = device->hasUnifiedMemory() ? Kind::integrated : Kind::discrete,
                            .language = Language::msl,
                            .binding_bytes = device->maxBufferLength(),
                            .shared_bytes = static_cast<uint32_t>(device->maxThreadgroupMemoryLength()),
                            .max_threads = static_cast<uint32_t>(device->maxThreadsPerThreadgroup().width)};
  if (device->supportsFamily(MTL::GPUFamilyApple7)) {  // This holds for the M1 and later.
    capabilities.subgroup_size = kAppleSimdWidth;
    capabilities.subgroup_matrices = {{8, 8, 8, MatrixInput::f16}, {8, 8, 8, MatrixInput::bf16}};
  }
  return capabilities;
}

Adapter adapter_of(MTL::Device* device, const std::function<Owned<MTL::CommandQueue>()>& queue) {
  return {.description = text_of(device->name()), .capabilities = capabilities_of(device), .open = [queue] {
            const Pool pool;
            return std::make_unique<MetalDriver>(queue());
          }};
}

Adapter adapter_of(const Owned<MTL::Device>& device) {
  return adapter_of(device.get(), [device] {
    auto queue = NS::TransferPtr(device->newCommandQueue());
    if (!queue) throw failure("making a command queue", nullptr, ANYATTN_DEVICE_UNAVAILABLE);
    return queue;
  });
}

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
  std::vector<std::shared_ptr<Memory>> kept_;  // The engine's command buffer may hold no references.
};

}  // namespace

Adapter adopted_queue(void* command_queue) {
  const Pool pool;
  auto* given = static_cast<MTL::CommandQueue*>(command_queue);
  Adapter adapter = adapter_of(given->device(), [queue = NS::RetainPtr(given)] { return queue; });
  // A wait on the engine's queue would never end behind a command buffer that it has enqueued and is still encoding.
  adapter.open_another = adapter_of(NS::RetainPtr(given->device())).open;
  return adapter;
}

Binding adopted_buffer(Driver& driver, void* buffer) {
  const Pool pool;
  auto* given = static_cast<MTL::Buffer*>(buffer);
  if (given->device() != static_cast<MetalDriver&>(driver).device())
    core::refuse("buffer belongs to another MTLDevice");
  return {std::make_shared<Buffer>(NS::RetainPtr(given)), 0, given->length()};
}

std::unique_ptr<Stream> adopted_encoder(Driver& driver, void* encoder) {
  const Pool pool;
  auto* given = static_cast<MTL::ComputeCommandEncoder*>(encoder);
  const auto& own = static_cast<MetalDriver&>(driver);
  if (given->device() != own.device()) core::refuse("encoder belongs to another MTLDevice");
  return std::make_unique<EncoderStream>(own.pipelines(), given);
}

}  // namespace metal

// Unlike the system's default device, this list needs no CoreGraphics.
std::vector<Adapter> metal_adapters() {
  const metal::Pool pool;
  const auto devices = NS::TransferPtr(MTL::CopyAllDevices());
  std::vector<Adapter> adapters;
  for (NS::UInteger index = 0; devices && index < devices->count(); ++index) {
    adapters.push_back(metal::adapter_of(NS::RetainPtr(devices->object<MTL::Device>(index))));
  }
  if (adapters.empty()) throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, "Metal has no devices");
  return adapters;
}

}  // namespace anyattn::drivers
