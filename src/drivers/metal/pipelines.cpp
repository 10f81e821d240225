#include "drivers/metal/pipelines.hpp"

#include <algorithm>

namespace anyattn::drivers::metal {
namespace {

constexpr const char* kEntryPoint = "main_0";  // Slang renames `main`, which Metal reserves.

static_assert(kUniformBytes < 4096, "setBytes takes less than 4 KB");

NS::String* string_of(const std::string& text) { return NS::String::string(text.c_str(), NS::UTF8StringEncoding); }

template <class Object>
Owned<Object> compiled(Object* object, const Program& program, NS::Error* const& error) {
  if (object == nullptr) throw failure(fmt::format("compiling {}", program.name), error);
  return NS::TransferPtr(object);
}

}  // namespace

Pipelines::Pipelines(MTL::Device* device)
    : device_(device),
      placeholder_(NS::TransferPtr(device->newBuffer(kBindingAlignment, MTL::ResourceStorageModeShared))) {
  if (!placeholder_) throw failure("allocating a buffer", nullptr, ANYATTN_OUT_OF_MEMORY);
}

MTL::Library* Pipelines::library_of(const Program& program) {
  Owned<MTL::Library>& library = libraries_[&program];
  if (library) return library.get();
  const auto options = create<MTL::CompileOptions>();
  // This gives the safe math mode and the precise functions, which keep infinities, NaNs and the order of sums.
  options->setFastMathEnabled(false);
  options->setLanguageVersion(MTL::LanguageVersion3_1);
  NS::Error* error = nullptr;
  library = compiled(device_->newLibrary(string_of(std::string(program.msl)), options.get(), &error), program, error);
  return library.get();
}

void Pipelines::compile(const Pipeline& pipeline) {
  if (states_.contains(pipeline)) return;
  const Program& program = *pipeline.program;
  const auto constants = create<MTL::FunctionConstantValues>();  // Metal ignores those that the function lacks.
  for (NS::UInteger id = 0; id < kConstants; ++id) {
    constants->setConstantValue(&pipeline.constants[id], MTL::DataTypeUInt, id);
  }
  NS::Error* error = nullptr;
  const auto function =
      compiled(library_of(program)->newFunction(string_of(kEntryPoint), constants.get(), &error), program, error);

  // Without the group's size Metal may spend so many registers on a thread that the group no longer fits.
  const auto descriptor = create<MTL::ComputePipelineDescriptor>();
  descriptor->setComputeFunction(function.get());
  descriptor->setMaxTotalThreadsPerThreadgroup(program.threads);
  const auto state = compiled(
      device_->newComputePipelineState(descriptor.get(), MTL::PipelineOptionNone, nullptr, &error), program, error);

  const auto lack = [&](const char* groups, uint32_t needed, NS::UInteger given) {
    return core::Error(ANYATTN_UNSUPPORTED, fmt::format("{} needs {} of {} threads, but this Metal device gives it {}",
                                                        program.name, groups, needed, given));
  };
  const NS::UInteger most = state->maxTotalThreadsPerThreadgroup();
  if (most < program.threads) throw lack("groups", program.threads, most);
  const NS::UInteger width = state->threadExecutionWidth();
  if (pipeline.subgroup_size != 0 && width != pipeline.subgroup_size) {
    throw lack("SIMD groups", pipeline.subgroup_size, width);
  }
  states_[pipeline] = state;
}

void Pipelines::encode(const Command& command, MTL::ComputeCommandEncoder* encoder) const {
  encoder->setComputePipelineState(states_.at(command.pipeline).get());
  for (NS::UInteger slot = 0; slot < kStorageBindings; ++slot) {
    const Binding& binding = command.bindings[slot];
    encoder->setBuffer(binding.memory ? handle_of(binding) : placeholder_.get(), binding.offset, slot);
  }
  std::array<std::byte, kUniformBytes> uniforms{};  // All are sent, since Metal may pad the struct further than we do.
  std::ranges::copy(command.uniforms, uniforms.begin());
  encoder->setBytes(uniforms.data(), uniforms.size(), kStorageBindings);
  encoder->dispatchThreadgroups({command.groups, 1, 1}, {command.pipeline.program->threads, 1, 1});
}

}  // namespace anyattn::drivers::metal
