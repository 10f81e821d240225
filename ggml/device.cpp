// The plug-in registers one device. It is an accelerator on host memory, so ggml's scheduler prefers it to the CPU for
// the nodes that it supports, and copies nothing.
#include <anyattn/anyattn.h>

#include <atomic>
#include <cstdio>
#include <exception>

#include "attention.hpp"
#include "backend.hpp"
#include "host.hpp"

namespace anyattn::ggml {
namespace {

constexpr const char* kDescription = "FlashAttention on the CPU";

// The scheduler asks about every layer of every graph, so each context gets one warning.
std::atomic<bool> has_warned = false;

// Before it computes anything, llama.cpp with `-fa auto` schedules a graph of a few queries, and turns flash attention
// off unless each node lands on its layer's device. The layers are ggml's unless `-dev` names this device, and then it
// opens a second back end.
bool is_worth_taking(const Tensor& node) {
  const int unstarted = unstarted_backends();
  if (unstarted > 0 && has_few_queries(node)) return unstarted > 1;
  return !is_too_brief(node, latest_threads());
}

bool supports_node(Device* /*device*/, const Tensor* node) noexcept {
  const Host& host = Host::get();
  if (!host.is_attention(*node)) return host.needs_no_work(*node);
  try {
    require_covered(*node);
    return is_worth_taking(*node);
  } catch (const std::exception& reason) {
    if (!has_warned.exchange(true)) {
      host.log(LogLevel::warning, "anyattn: leaving attention to ggml, since %s\n", reason.what());
    }
    return false;
  }
}

void describe(Device* /*device*/, DeviceProperties* properties) {
  properties->name = kName;
  properties->description = kDescription;
  properties->type = DeviceType::accelerator;
  properties->wraps_host_memory = true;
  properties->allows_mapped_files = true;
}

Device* only_device(Registry* registry, size_t /*index*/) {
  static Device device{
      .name = [](Device*) { return kName; },
      .description = [](Device*) { return kDescription; },
      .memory = [](Device*, size_t* free_bytes, size_t* total_bytes) { *free_bytes = *total_bytes = 0; },
      .type = [](Device*) { return DeviceType::accelerator; },
      .properties = describe,
      .open_backend =
          [](Device* self, const char* /*parameters*/) {
            has_warned = false;
            return open_backend(self);
          },
      .buffer_type = [](Device*) { return Host::get().cpu_buffer_type(); },
      .pinned_buffer_type = {},
      .wrap_host_memory = [](Device*, void* memory, size_t bytes,
                             size_t) { return Host::get().wrap_host_memory(memory, bytes); },
      .supports_node = supports_node,
      .supports_buffer_type = [](Device*, BufferType* type) { return Host::get().is_host_memory(type); },
      .offloading_and_events = {},
      .registry = registry,
      .context = nullptr};
  return &device;
}

Registry registry{.api_version = 0,
                  .name = [](Registry*) { return kName; },
                  .device_count = [](Registry*) { return size_t{1}; },
                  .device = only_device,
                  .extension = find_extension,
                  .context = nullptr};

}  // namespace
}  // namespace anyattn::ggml

// ggml calls this when it loads the plug-in. On null it goes on without it. A ggml that is not known may log in another
// way, so the reason goes to standard error.
extern "C" ANYATTN_API void* ggml_backend_init() noexcept {
  try {
    anyattn::ggml::registry.api_version = anyattn::ggml::Host::get().api_version;
    return &anyattn::ggml::registry;
  } catch (const std::exception& reason) {
    static_cast<void>(std::fprintf(stderr, "anyattn: leaving attention to ggml, since %s\n", reason.what()));
    return nullptr;
  }
}
