#include "drivers/webgpu/pipelines.hpp"

#include "core/error.hpp"

namespace anyattn::drivers::webgpu {
namespace {

// Every binding is writable, since a dispatch may not bind one buffer both as writable and as read-only.
Owned<WGPUBindGroupLayout> create_group_layout(const Context& context) {
  std::array<WGPUBindGroupLayoutEntry, kStorageBindings + 1> entries{};
  for (uint32_t slot = 0; slot < entries.size(); ++slot) {
    const auto type = slot < kStorageBindings ? WGPUBufferBindingType_Storage : WGPUBufferBindingType_Uniform;
    entries[slot] = {.binding = slot, .visibility = WGPUShaderStage_Compute, .buffer = {.type = type}};
  }
  return context.create(context.api.wgpuDeviceCreateBindGroupLayout, context.api.wgpuBindGroupLayoutRelease,
                        {.entryCount = entries.size(), .entries = entries.data()}, "making a bind group layout");
}

Owned<WGPUPipelineLayout> create_pipeline_layout(const Context& context, WGPUBindGroupLayout group) {
  return context.create(context.api.wgpuDeviceCreatePipelineLayout, context.api.wgpuPipelineLayoutRelease,
                        {.bindGroupLayoutCount = 1, .bindGroupLayouts = &group}, "making a pipeline layout");
}

}  // namespace

Pipelines::Pipelines(const Context& context)
    : context_(context),
      group_layout_(create_group_layout(context)),
      layout_(create_pipeline_layout(context, group_layout_.get())),
      placeholders_(context.create_buffer(kStorageBindings * kBindingAlignment, WGPUBufferUsage_Storage)) {}

void Pipelines::compile(const Pipeline& pipeline) {
  if (compiled_.contains(pipeline)) return;
  const Api& api = context_.api;
  const std::string_view code = pipeline.program->wgsl;
  const std::string doing = core::text("compiling ", pipeline.program->name);
  const WGPUShaderSourceWGSL source{.chain = {.sType = WGPUSType_ShaderSourceWGSL}, .code = view_of(code)};
  const auto module = context_.create(api.wgpuDeviceCreateShaderModule, api.wgpuShaderModuleRelease,
                                      {.nextInChain = &source.chain}, doing.c_str());
  std::array<std::string, kConstants> ids;
  std::vector<WGPUConstantEntry> constants;
  for (uint32_t id = 0; id < kConstants; ++id) {
    ids[id] = std::to_string(id);
    if (code.find("@id(" + ids[id] + ")") == std::string_view::npos) continue;  // setting it would be an error
    constants.push_back({.key = view_of(ids[id]), .value = static_cast<double>(pipeline.constants[id])});
  }
  const WGPUProgrammableStageDescriptor stage{.module = module.get(),
                                              .entryPoint = view_of("main"),
                                              .constantCount = constants.size(),
                                              .constants = constants.data()};
  compiled_[pipeline] = context_.create(api.wgpuDeviceCreateComputePipeline, api.wgpuComputePipelineRelease,
                                        {.layout = layout_.get(), .compute = stage}, doing.c_str());
}

Owned<WGPUBindGroup> Pipelines::bind(const Bindings& bindings, WGPUBuffer uniforms, uint64_t uniform_offset) const {
  std::array<WGPUBindGroupEntry, kStorageBindings + 1> entries{};
  for (uint32_t slot = 0; slot < kStorageBindings; ++slot) {
    const Binding& binding = bindings[slot];
    if (binding.memory) {
      entries[slot] = {
          .binding = slot, .buffer = handle_of(*binding.memory), .offset = binding.offset, .size = binding.bytes};
    } else {
      entries[slot] = {.binding = slot,
                       .buffer = placeholders_.get(),
                       .offset = slot * kBindingAlignment,
                       .size = kBindingAlignment};
    }
  }
  entries.back() = {.binding = kStorageBindings, .buffer = uniforms, .offset = uniform_offset, .size = kUniformBytes};
  return context_.create(context_.api.wgpuDeviceCreateBindGroup, context_.api.wgpuBindGroupRelease,
                         {.layout = group_layout_.get(), .entryCount = entries.size(), .entries = entries.data()},
                         "binding buffers");
}

}  // namespace anyattn::drivers::webgpu
