// These are the layouts of what the plug-in exchanges with ggml, in the releases that host.cpp accepts. ggml does not
// install the header of its back-end interface. A run of optional functions that stay null is an array here.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace anyattn::ggml {

struct Graph;
struct BufferType;
struct Buffer;
struct Device;
struct Registry;

template <size_t kCount>
using Unused = std::array<void*, kCount>;

// NOLINTBEGIN(performance-enum-size): These are C's enumerations.

// GGUF files store these numbers, so they never move.
enum class Type : int32_t { f32 = 0, f16 = 1, q4_0 = 2, q8_0 = 8, bf16 = 30 };

enum class Status : int32_t { failed = -1, success = 0 };

enum class LogLevel : int32_t { info = 2, warning = 3, error = 4 };

enum class DeviceType : int32_t { cpu = 0, accelerator = 3 };

// NOLINTEND(performance-enum-size)

// A node with this flag lies on the branch of its graph that is to be computed.
inline constexpr uint32_t kComputeFlag = 16;

// The axes go from the innermost to the outermost. ggml's struct has more fields after these.
struct Tensor {
  Type type;
  Buffer* buffer;
  std::array<int64_t, 4> shape;
  std::array<size_t, 4> byte_strides;
  int32_t operation;  // The numbers differ between releases.
  std::array<int32_t, 16> parameters;
  uint32_t flags;
  std::array<const Tensor*, 10> sources;
  const Tensor* viewed;
  size_t view_offset;
  void* data;
};

// A back end is one stream of work on a device. Three or five optional functions copy tensors, by the release.
template <size_t kCopyFunctions>
struct BackendLayout {
  const std::array<uint8_t, 16>* guid;
  const char* (*name)(void* backend);
  void (*free)(void* backend);
  Unused<kCopyFunctions> copies;
  Unused<5> synchronization_and_plans;
  Status (*compute)(void* backend, Graph* graph);
  Unused<3> events_and_optimizer;
  Device* device;
  void* context;
};

// ggml zeroes this before it asks.
struct DeviceProperties {
  const char* name;
  const char* description;
  size_t free_bytes;
  size_t total_bytes;
  DeviceType type;
  const char* id;
  bool is_asynchronous;
  bool has_pinned_buffers;
  bool wraps_host_memory;
  bool has_events;
  bool allows_mapped_files;  // Older releases have padding here.
};

struct Device {
  const char* (*name)(Device* device);
  const char* (*description)(Device* device);
  void (*memory)(Device* device, size_t* free_bytes, size_t* total_bytes);
  DeviceType (*type)(Device* device);
  void (*properties)(Device* device, DeviceProperties* properties);
  void* (*open_backend)(Device* device, const char* parameters);
  BufferType* (*buffer_type)(Device* device);
  Unused<1> pinned_buffer_type;
  Buffer* (*wrap_host_memory)(Device* device, void* memory, size_t bytes, size_t largest_tensor);
  bool (*supports_node)(Device* device, const Tensor* node);
  bool (*supports_buffer_type)(Device* device, BufferType* type);
  Unused<4> offloading_and_events;
  Registry* registry;
  void* context;
};

struct Registry {
  int32_t api_version;
  const char* (*name)(Registry* registry);
  size_t (*device_count)(Registry* registry);
  Device* (*device)(Registry* registry, size_t index);
  void* (*extension)(Registry* registry, const char* name);
  void* context;
};

}  // namespace anyattn::ggml
