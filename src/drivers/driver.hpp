// A driver is what a GPU API must offer for running compute shaders. It knows nothing of attention.
#pragma once

#include <anyattn/vulkan.h>
#include <anyattn/webgpu.h>

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "drivers/capabilities.hpp"

namespace anyattn::drivers {

// Every program has these storage bindings, and one uniform block after them.
inline constexpr uint32_t kStorageBindings = 8;
inline constexpr uint32_t kUniformBytes = 768;
inline constexpr uint32_t kConstants = 23;
// A binding's offset and an allocation's size are multiples of this. No API may ask for more.
inline constexpr uint64_t kBindingAlignment = 256;
// Every API allows this many groups in one dispatch.
inline constexpr uint32_t kMaxGroups = 65535;

// A Program is one shader, in each language that it is built for. Its entry point is `main`.
struct Program {
  const char* name = "";
  uint32_t threads = 0;  // A group has this many, all along x.
  std::span<const uint32_t> spirv;
  std::string_view wgsl;
  std::string_view msl;
};

// A Pipeline is a program with its specialisation constants and its subgroup size chosen.
struct Pipeline {
  const Program* program = nullptr;
  // The index is the specialisation id. A program need not have them all.
  std::array<uint32_t, kConstants> constants{};
  // With 0, any size will do. Otherwise this is Capabilities::subgroup_size, and the subgroups are full.
  uint32_t subgroup_size = 0;

  auto operator<=>(const Pipeline&) const = default;
};

// Memory points to the API's own object for a buffer on the device. Work in flight keeps its buffers alive.
using Memory = std::shared_ptr<void>;

struct Binding {
  Memory memory;  // It is null if the program will not touch this binding.
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

using Bindings = std::array<Binding, kStorageBindings>;

struct Command {
  Pipeline pipeline;                    // It must have been compiled.
  std::span<const std::byte> uniforms;  // There are at most kUniformBytes, which recording copies.
  Bindings bindings;
  uint32_t groups = 0;
  bool may_overlap = false;  // It needs nothing from the commands since the last one that said false.
};

// A Stream takes commands in order, and each sees the results of all before it. A launch's stream points to one.
class Stream {
 public:
  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  virtual void record(const Command& command) = 0;
};

// A Driver is a device with its own stream. Calls come one at a time, and throw core::Error. Once the device is lost,
// so do all that follow.
class Driver : public Stream {
 public:
  virtual Memory allocate(uint64_t bytes) = 0;
  // These two take any offset and size, and return when the copy is complete.
  virtual void upload(const Binding& to, const std::byte* host) = 0;
  virtual void download(const Binding& from, std::byte* host) = 0;

  // Does nothing if it has compiled this pipeline before.
  virtual void compile(const Pipeline& pipeline) = 0;
  // Tells whether compile() may be called beside any other call, itself included.
  [[nodiscard]] virtual bool compiles_concurrently() const { return false; }
  virtual void submit() = 0;
  // Submits what has been recorded, and waits for it.
  virtual void wait() = 0;

  // Returns the seconds, by the device's clock, that the commands which `work` records take.
  virtual double time(const std::function<void()>& work) = 0;

  // These wrap an engine's objects, where the API's interop header takes them. They change nothing in the driver, and
  // so may be called beside any other call. The driver outlives the stream.
  virtual Binding adopted_buffer(void* /*buffer*/) const { throw std::logic_error("it adopts no buffers"); }
  virtual std::unique_ptr<Stream> adopted_stream(void* /*commands*/) const {
    throw std::logic_error("it has no streams");
  }
};

// An Adapter is a device that can be listed without being started.
struct Adapter {
  std::string description;
  Capabilities capabilities;
  std::function<std::unique_ptr<Driver>()> open;
  // Starts another device on the same GPU. It is set only for an engine's queue that some calls must leave alone.
  std::function<std::unique_ptr<Driver>()> open_another{};  // NOLINT(readability-redundant-member-init): -Wextra asks.
};

// Each of these returns at least one adapter, or throws a core::Error that says why there is none.
std::vector<Adapter> metal_adapters();
std::vector<Adapter> vulkan_adapters();
std::vector<Adapter> webgpu_adapters();

// Each of these makes an adapter of an engine's own device.
Adapter metal_adapter_for(void* command_queue);
Adapter vulkan_adapter_for(const anyattn_vulkan_engine& engine);
Adapter webgpu_adapter_for(const anyattn_webgpu_engine& engine);

}  // namespace anyattn::drivers
