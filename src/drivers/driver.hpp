// What a GPU API must offer for running compute shaders. A driver knows nothing of attention.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "drivers/capabilities.hpp"

namespace anyattn::drivers {

// Every program has these storage bindings, and one uniform block after them.
inline constexpr uint32_t kStorageBindings = 8;
inline constexpr uint32_t kUniformBytes = 512;
inline constexpr uint32_t kConstants = 8;
// Of a binding's offset, and of the size of an allocation. No API may ask for more.
inline constexpr uint64_t kBindingAlignment = 256;
// The groups of one dispatch. Every API allows this many.
inline constexpr uint32_t kMaxGroups = 65535;

// One shader, in each language that it is built for. Its entry point is `main`.
struct Program {
  const char* name = "";
  uint32_t threads = 0;  // of a group, all along x
  std::span<const uint32_t> spirv;
  std::string_view wgsl;
  std::string_view msl;
};

// A program with its late choices made.
struct Pipeline {
  const Program* program = nullptr;
  std::array<uint32_t, kConstants> constants{};  // by specialization id; a program need not have them all
  uint32_t subgroup_size = 0;                    // 0: any; else Capabilities::subgroup_size, in full subgroups

  auto operator<=>(const Pipeline&) const = default;
};

// A buffer on the device. Work in flight keeps its buffers alive.
class Memory {
 public:
  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  virtual ~Memory() = default;
};

struct Binding {
  std::shared_ptr<Memory> memory;  // null: the program will not touch this binding
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

using Bindings = std::array<Binding, kStorageBindings>;

struct Command {
  Pipeline pipeline;                    // compiled before
  std::span<const std::byte> uniforms;  // at most kUniformBytes, copied when recorded
  Bindings bindings;
  uint32_t groups = 0;
  bool may_overlap = false;  // it needs nothing from the commands since the last one that said false
};

// Takes commands in order: each sees the results of all before it. A launch's stream points to one of these.
class Stream {
 public:
  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  virtual void record(const Command& command) = 0;
};

// A device and its own stream. Calls come one at a time, and throw core::Error. Once the device is lost, so do all
// that follow.
class Driver : public Stream {
 public:
  virtual std::shared_ptr<Memory> allocate(uint64_t bytes) = 0;
  // These two take any offset and size, and return when the copy is complete.
  virtual void upload(const Binding& to, const std::byte* host) = 0;
  virtual void download(const Binding& from, std::byte* host) = 0;

  // Does nothing if it has compiled this pipeline before.
  virtual void compile(const Pipeline& pipeline) = 0;
  // Whether compile() may be called beside any other call, itself included.
  [[nodiscard]] virtual bool compiles_concurrently() const { return false; }
  virtual void submit() = 0;
  // Submits too.
  virtual void wait() = 0;

  // Seconds by the device's clock for what `work` records.
  virtual double time(const std::function<void()>& work) = 0;
};

// A device that can be listed without being started.
struct Adapter {
  std::string description;
  Capabilities capabilities;
  std::function<std::unique_ptr<Driver>()> open;
  // Only for an engine's queue that some calls must leave alone: starts another device on the same GPU.
  std::function<std::unique_ptr<Driver>()> open_another{};  // NOLINT(readability-redundant-member-init): for -Wextra
};

// Gives at least one adapter, or throws a core::Error that says why there is none.
std::vector<Adapter> metal_adapters();
std::vector<Adapter> vulkan_adapters();
std::vector<Adapter> webgpu_adapters();

}  // namespace anyattn::drivers
