// This mocks the way from a shader's source to a pipeline state.
#include "tests/metal/mock/pipelines.hpp"

#include <algorithm>
#include <set>
#include <stdexcept>

#include "tests/metal/mock/control.hpp"
#include "tests/metal/msl/runtime.h"

namespace anyattn::mock {
namespace {

constexpr size_t kDataTypeUInt = 33;
constexpr size_t kLanguageVersion31 = (3 << 16) + 1;
constexpr long kCompileFailure = 3;

struct CompileOptions final : Body {
  bool is_fast = true;
  size_t version = 0;
};

struct ConstantValues final : Body {
  Constants values;
};

struct Library final : Body {
  std::string source;
  std::string entry_point;
};

struct Function final : Body {
  std::string source;
  Constants constants;
};

struct Descriptor final : Body {
  Strong function;
  size_t threads = 0;
};

std::set<std::string> sources_run;

std::string edited(const std::string& source) {
  return conditions.edit_source == nullptr ? source : conditions.edit_source(source);
}

Object* refused(Object** error, const std::string& reason) {
  *error = autoreleased(new_error(kCompileFailure, reason));
  return nullptr;
}

Object* new_library(Object* source, Object* options, Object** error) {
  require(!options->as<CompileOptions>().is_fast, "fast math would assume away infinities and NaNs");
  require(options->as<CompileOptions>().version == kLanguageVersion31, "the stand-in follows MSL 3.1");
  auto library = std::make_unique<Library>();
  library->source = text_of(source);
  try {
    library->entry_point = compile(edited(library->source)).entry_point;
  } catch (const std::runtime_error& complaint) {
    return refused(error, complaint.what());
  }
  return adopt(std::move(library));
}

Object* new_function(const Library& library, Object* name, Object* constants, Object** error) {
  if (text_of(name) != library.entry_point) return refused(error, "no function is named " + text_of(name));
  auto function = std::make_unique<Function>();
  function->source = library.source;
  function->constants = constants->as<ConstantValues>().values;
  return adopt(std::move(function));
}

Object* new_state(const Descriptor& descriptor) {
  require(descriptor.function != nullptr, "a pipeline descriptor has no function");
  const auto& function = descriptor.function->as<Function>();
  const size_t wanted = descriptor.threads == 0 ? conditions.most_threads : descriptor.threads;
  return make<PipelineState>(function.source, function.constants, std::min(wanted, conditions.most_threads));
}

void define_pipelines() {
  define_class("MTLCompileOptions", [] { return make<CompileOptions>(); });
  define_class("MTLFunctionConstantValues", [] { return make<ConstantValues>(); });
  define_class("MTLComputePipelineDescriptor", [] { return make<Descriptor>(); });
  define("setFastMathEnabled:", [](Object* self, Selector*, bool on) { self->as<CompileOptions>().is_fast = on; });
  define("setLanguageVersion:",
         [](Object* self, Selector*, size_t version) { self->as<CompileOptions>().version = version; });
  define("setConstantValue:type:atIndex:",
         [](Object* self, Selector*, const uint32_t* value, size_t type, size_t index) {
           require(type == kDataTypeUInt, "the stand-in's function constants are all uint");
           self->as<ConstantValues>().values[index] = *value;
         });
  define("newLibraryWithSource:options:error:", [](Object*, Selector*, Object* source, Object* options,
                                                   Object** error) { return new_library(source, options, error); });
  define("newFunctionWithName:constantValues:error:",
         [](Object* self, Selector*, Object* name, Object* constants, Object** error) {
           return new_function(self->as<Library>(), name, constants, error);
         });
  define("setComputeFunction:",
         [](Object* self, Selector*, Object* function) { self->as<Descriptor>().function = retained(function); });
  define("setMaxTotalThreadsPerThreadgroup:",
         [](Object* self, Selector*, size_t threads) { self->as<Descriptor>().threads = threads; });
  define("newComputePipelineStateWithDescriptor:options:reflection:error:",
         [](Object*, Selector*, Object* descriptor) { return new_state(descriptor->as<Descriptor>()); });
  define("maxTotalThreadsPerThreadgroup",
         [](Object* self, Selector*) { return self->as<PipelineState>().most_threads; });
  define("threadExecutionWidth", [](Object*, Selector*) -> size_t { return msl::kSimdWidth; });
}

const bool kHasPipelines = (define_pipelines(), true);

}  // namespace

bool has_run(std::string_view source) { return sources_run.contains(std::string(source)); }

Kernel PipelineState::kernel() {
  if (kernel_ == nullptr) sources_run.insert(source_);
  if (kernel_ == nullptr || edited_by_ != conditions.edit_source) kernel_ = load(compile(edited(source_)), constants_);
  edited_by_ = conditions.edit_source;
  return kernel_;
}

}  // namespace anyattn::mock
