// This driver puts a page's WebGPU under the planner. A page cannot wait, so the driver only tells src/recording.ts
// what to do, and that is done after the call has returned.
#include "drivers/driver.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <stdexcept>

#include "api/boundary.hpp"
#include "api/self_test.hpp"
#include "drivers/webgpu/aliasing.hpp"
#include "drivers/webgpu/limits.hpp"
#include "shader/backend.hpp"

#ifdef __wasm__
#define ANYATTN_IMPORT(name) __attribute__((import_module("page"), import_name(#name))) name
#else
#define ANYATTN_IMPORT(name) name  // The linters read a native build.
#endif

// These are the members of `Driver` in src/library.ts. Sizes travel as doubles, which are JavaScript's numbers.
namespace anyattn::page {

int ANYATTN_IMPORT(allocate)(double bytes);
void ANYATTN_IMPORT(release)(int buffer);
void ANYATTN_IMPORT(upload)(int buffer, const std::byte* host, size_t bytes);
anyattn_status ANYATTN_IMPORT(download)(int buffer, std::byte* host, size_t bytes, char* fault, size_t fault_bytes);
int ANYATTN_IMPORT(compile)(const char* name, const char* wgsl, size_t wgsl_bytes, const uint32_t* constants,
                            size_t constant_count, const drivers::webgpu::Access* accesses, size_t access_count);
void ANYATTN_IMPORT(bind)(int slot, int buffer, double offset, double bytes);
void ANYATTN_IMPORT(dispatch)(int pipeline, uint32_t groups, const std::byte* uniforms, size_t bytes);
void ANYATTN_IMPORT(submit)();
void ANYATTN_IMPORT(forget)();

}  // namespace anyattn::page

namespace anyattn::web {
namespace {

constexpr const char* kName = "webgpu";

// NOLINTBEGIN(readability-identifier-naming): The members have WebGPU's names.
struct Limits {
  uint32_t maxStorageBuffersPerShaderStage, maxComputeWorkgroupsPerDimension, maxComputeWorkgroupStorageSize,
      maxComputeInvocationsPerWorkgroup, maxComputeWorkgroupSizeX, maxStorageBufferBindingSize;
};
// NOLINTEND(readability-identifier-naming)

struct PageBuffer {
  PageBuffer(int its_number, uint64_t its_bytes) : number(its_number), bytes(its_bytes) {}
  PageBuffer(const PageBuffer&) = delete;
  PageBuffer& operator=(const PageBuffer&) = delete;
  ~PageBuffer() { page::release(number); }

  int number;
  uint64_t bytes;
};

const PageBuffer& buffer_of(const drivers::Binding& binding) {
  return *static_cast<const PageBuffer*>(binding.memory.get());
}

class PageDriver final : public drivers::Driver {
 public:
  drivers::Memory allocate(uint64_t bytes) override {
    return std::make_shared<PageBuffer>(page::allocate(static_cast<double>(bytes)), bytes);
  }

  void upload(const drivers::Binding& to, const std::byte* host) override {
    page::upload(copied_buffer(to), host, to.bytes);
  }

  // The page interrupts the call to fetch the bytes, and then repeats the call from its start.
  void download(const drivers::Binding& from, std::byte* host) override {
    std::array<char, 1024> fault{};
    const anyattn_status status = page::download(copied_buffer(from), host, from.bytes, fault.data(), fault.size() - 1);
    if (status != ANYATTN_OK) throw Error(status, fault.data());
  }

  void compile(const drivers::Pipeline& pipeline) override {
    if (pipelines_.contains(pipeline)) return;
    const drivers::Program& program = *pipeline.program;
    const drivers::webgpu::Accesses accesses = drivers::webgpu::accesses_of(program);
    pipelines_[pipeline] =
        page::compile(program.name, program.wgsl.data(), program.wgsl.size(), pipeline.constants.data(),
                      drivers::kConstants, accesses.data(), accesses.size());
  }

  void record(const drivers::Command& command) override {
    drivers::Command trimmed = command;
    for (drivers::Binding& binding : trimmed.bindings) {
      if (binding.memory) binding.bytes = std::min(binding.bytes, buffer_of(binding).bytes - binding.offset);
    }
    for (const drivers::Command& each : aliasing_.resolved(trimmed)) dispatch(each);
  }

  void submit() override { page::submit(); }
  void wait() override {}
  double time(const std::function<void()>& /*work*/) override { throw std::logic_error("a page cannot wait"); }

 private:
  // Only the self-test copies, and it takes whole tensors.
  static int copied_buffer(const drivers::Binding& binding) {
    if (binding.offset != 0) throw std::logic_error("a page copies only from the start of a buffer");
    return buffer_of(binding).number;
  }

  void dispatch(const drivers::Command& command) const {
    for (int slot = 0; const drivers::Binding& binding : command.bindings) {
      if (binding.memory) {
        page::bind(slot, buffer_of(binding).number, static_cast<double>(binding.offset),
                   static_cast<double>(binding.bytes));
      }
      ++slot;
    }
    std::array<std::byte, drivers::kUniformBytes> uniforms{};
    std::ranges::copy(command.uniforms, uniforms.begin());
    page::dispatch(pipelines_.at(command.pipeline), command.groups, uniforms.data(), uniforms.size());
  }

  std::map<drivers::Pipeline, int> pipelines_;
  drivers::webgpu::Aliasing aliasing_{*this};
};

// A test that reaches its verdict has only repeated what the page has run already.
std::string self_test(const std::shared_ptr<core::Device>& device, const std::string& kernel,
                      const shader::Variant& variant) {
  const std::string fault = api::self_test_fault(device, kernel, variant);
  page::forget();
  return fault;
}

}  // namespace

extern "C" ANYATTN_API anyattn_status anyattn_web_device_open(const char* description, bool is_software,
                                                              const Limits* limits, anyattn_device** device) {
  return api::guarded([&] {
    // A browser does not say whether a GPU is discrete, so each gets the shorter submissions of an integrated one.
    const drivers::Kind kind = is_software ? drivers::Kind::software : drivers::Kind::integrated;
    const drivers::Adapter adapter{.description = description,
                                   .capabilities = drivers::webgpu::capabilities_of(*limits, kind, "the device"),
                                   .open = [] { return std::make_unique<PageDriver>(); }};
    *device = new anyattn_device{shader::device(kName, adapter, self_test)};
  });
}

// The page's buffer is released with the handle. Its size is a multiple of 4 bytes.
extern "C" ANYATTN_API anyattn_status anyattn_web_buffer_adopt(anyattn_device* device, int buffer, double size,
                                                               void** handle) {
  return api::guarded([&] {
    const auto bytes = static_cast<uint64_t>(size);
    *handle = shader::queue_of(*device->device, kName).adopt({std::make_shared<PageBuffer>(buffer, bytes), 0, bytes});
  });
}

}  // namespace anyattn::web
