#include "drivers/webgpu/pipelines.hpp"

#include "core/error.hpp"

namespace anyattn::drivers::webgpu {
namespace {

Owned<WGPUBindGroupLayout> create_group_layout(const Context& context, const Accesses& accesses) {
  std::vector<WGPUBindGroupLayoutEntry> entries;
  const auto add = [&](uint32_t slot, WGPUBufferBindingType type) {
    entries.push_back({.binding = slot, .visibility = WGPUShaderStage_Compute, .buffer = {.type = type}});
  };
  for (uint32_t slot = 0; slot < kStorageBindings; ++slot) {
    if (accesses[slot] == Access::read) add(slot, WGPUBufferBindingType_ReadOnlyStorage);
    if (accesses[slot] == Access::write) add(slot, WGPUBufferBindingType_Storage);
  }
  add(kStorageBindings, WGPUBufferBindingType_Uniform);
  return context.create(context.api.wgpuDeviceCreateBindGroupLayout, context.api.wgpuBindGroupLayoutRelease,
                        {.entryCount = entries.size(), .entries = entries.data()}, "making a bind group layout");
}

}  // namespace

Pipelines::Pipelines(const Context& context) : context_(context) {
  for (Owned<WGPUBuffer>& each : placeholders_)
    each = context.create_buffer(kBindingAlignment, WGPUBufferUsage_Storage);
}

void Pipelines::compile(const Pipeline& pipeline) {
  if (compiled_.contains(pipeline)) return;
  const Api& api = context_.api;
  const std::string_view code = pipeline.program->wgsl;
  const std::string doing = fmt::format("compiling {}", pipeline.program->name);
  const WGPUShaderSourceWGSL source{.chain = {.sType = WGPUSType_ShaderSourceWGSL}, .code = view_of(code)};
  const auto module = context_.create(api.wgpuDeviceCreateShaderModule, api.wgpuShaderModuleRelease,
                                      {.nextInChain = &source.chain}, doing.c_str());
  std::array<std::string, kConstants> ids;
  std::vector<WGPUConstantEntry> constants;
  for (uint32_t id = 0; id < kConstants; ++id) {
    ids[id] = std::to_string(id);
    if (code.find("@id(" + ids[id] + ")") == std::string_view::npos) continue;  // Setting it would be an error.
    constants.push_back({.key = view_of(ids[id]), .value = static_cast<double>(pipeline.constants[id])});
  }
  const WGPUProgrammableStageDescriptor stage{.module = module.get(),
                                              .entryPoint = view_of("main"),
                                              .constantCount = constants.size(),
                                              .constants = constants.data()};
  const Accesses accesses = accesses_of(*pipeline.program);
  const auto group_layout = create_group_layout(context_, accesses);
  WGPUBindGroupLayout group = group_layout.get();
  const auto layout =
      context_.create(api.wgpuDeviceCreatePipelineLayout, api.wgpuPipelineLayoutRelease,
                      {.bindGroupLayoutCount = 1, .bindGroupLayouts = &group}, "making a pipeline layout");
  const auto handle = context_.create(api.wgpuDeviceCreateComputePipeline, api.wgpuComputePipelineRelease,
                                      {.layout = layout.get(), .compute = stage}, doing.c_str());
  compiled_.emplace(pipeline, Compiled{accesses, group_layout, handle});
}

void Pipelines::encode(WGPUComputePassEncoder pass, const Command& command, WGPUBuffer uniforms,
                       uint64_t uniform_offset) const {
  const Api& api = context_.api;
  const Compiled& compiled = compiled_.at(command.pipeline);
  std::vector<WGPUBindGroupEntry> entries;
  for (uint32_t slot = 0; slot < kStorageBindings; ++slot) {
    if (compiled.accesses[slot] == Access::none) continue;
    if (const Binding& binding = command.bindings[slot]; binding.memory) {
      entries.push_back(
          {.binding = slot, .buffer = handle_of(binding), .offset = binding.offset, .size = binding.bytes});
    } else {
      entries.push_back({.binding = slot, .buffer = placeholders_[slot].get(), .size = kBindingAlignment});
    }
  }
  entries.push_back({.binding = kStorageBindings, .buffer = uniforms, .offset = uniform_offset, .size = kUniformBytes});
  const auto group = context_.create(
      api.wgpuDeviceCreateBindGroup, api.wgpuBindGroupRelease,
      {.layout = compiled.layout.get(), .entryCount = entries.size(), .entries = entries.data()}, "binding buffers");
  api.wgpuComputePassEncoderSetPipeline(pass, compiled.handle.get());
  api.wgpuComputePassEncoderSetBindGroup(pass, 0, group.get(), 0, nullptr);
  api.wgpuComputePassEncoderDispatchWorkgroups(pass, command.groups, 1, 1);
}

}  // namespace anyattn::drivers::webgpu
