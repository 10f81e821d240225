// This file lists the Vulkan devices that can run the shaders.
#include <optional>
#include <string>

#include "core/error.hpp"
#include "drivers/usable.hpp"
#include "drivers/vulkan/context.hpp"

namespace anyattn::drivers {
namespace vulkan {
namespace {

// `wanted` is an engine's choice. Otherwise the first family that computes is the one for general work.
void choose_queue(Physical& physical, std::optional<uint32_t> wanted) {
  const auto families = enumerated<VkQueueFamilyProperties>([&](uint32_t* count, VkQueueFamilyProperties* items) {
    api().vkGetPhysicalDeviceQueueFamilyProperties(physical.handle, count, items);
  });
  for (uint32_t family = 0; family < families.size(); ++family) {
    if (wanted.value_or(family) != family || (families[family].queueFlags & VK_QUEUE_COMPUTE_BIT) == 0) continue;
    physical.queue_family = family;
    physical.timestamp_bits = families[family].timestampValidBits;
    return;
  }
  if (wanted) core::refuse("queue_family is {}, which is not one that computes", *wanted);
  throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, fmt::format("{} cannot compute", physical.properties.deviceName));
}

// Describes the device, or throws an error that says what it lacks.
Physical examined(VkPhysicalDevice handle, std::optional<uint32_t> queue_family = std::nullopt) {
  Physical physical{.handle = handle};
  const VkPhysicalDeviceProperties& properties = physical.properties;
  api().vkGetPhysicalDeviceProperties(handle, &physical.properties);
  const std::string name = properties.deviceName;
  require_of(name, properties.apiVersion >= VK_API_VERSION_1_1, "lacks Vulkan 1.1");
  require_of(name, properties.limits.maxPerStageDescriptorStorageBuffers >= kStorageBindings,
             fmt::format("binds fewer than {} storage buffers", kStorageBindings));
  refuse_old_lavapipe(name, properties.vendorID, VK_API_VERSION_MAJOR(properties.driverVersion));
  choose_queue(physical, queue_family);

  VkPhysicalDeviceSubgroupProperties subgroups{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES};
  VkPhysicalDeviceMaintenance3Properties sizes{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES,
                                               .pNext = &subgroups};
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): The driver fills it in.
  VkPhysicalDeviceDriverProperties driver{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES};
  if (properties.apiVersion >= VK_API_VERSION_1_2) subgroups.pNext = &driver;
  VkPhysicalDeviceProperties2 more{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &sizes};
  api().vkGetPhysicalDeviceProperties2(handle, &more);
  physical.allocation_bytes = sizes.maxMemoryAllocationSize;
  const std::string driver_version = driver.driverName[0] == '\0'
                                         ? fmt::format("{:#x}", properties.driverVersion)
                                         : fmt::format("{} {}", driver.driverName, driver.driverInfo);
  physical.description = fmt::format("{}, driver {}, Vulkan {}.{}, subgroups of {}", name, driver_version,
                                     VK_API_VERSION_MAJOR(properties.apiVersion),
                                     VK_API_VERSION_MINOR(properties.apiVersion), subgroups.subgroupSize);
  return physical;
}

Adapter adapter_of(VkPhysicalDevice handle) {
  const Physical physical = examined(handle);
  Adapter adapter{.description = physical.description + (is_validating() ? ", validated" : ""),
                  .open = [physical] { return open(new_context(physical, true)); }};
  with_useful_features(physical, true, [&](const VkDeviceCreateInfo& enabled) {
    adapter.capabilities = capabilities_of(instance(), physical, enabled);
  });
  return adapter;
}

}  // namespace
}  // namespace vulkan

Adapter vulkan_adapter_for(const anyattn_vulkan_engine& engine) {
  using namespace vulkan;
  const Physical physical = examined(engine.physical_device, engine.queue_family);
  const VkDeviceCreateInfo nothing{};
  const VkDeviceCreateInfo& enabled = engine.created_with != nullptr ? *engine.created_with : nothing;
  const Capabilities capabilities = capabilities_of(engine.instance, physical, enabled);
  const PreservedFloats floats = preserved_floats_of(physical.handle, enabled);
  const Owned<VkDevice> borrowed(engine.device, [](VkDevice) {});
  return {.description = physical.description,
          .capabilities = capabilities,
          .open = [=] { return open({physical, borrowed, engine.queue, engine.pipeline_cache, floats}); },
          .open_another =
              [=] {
                Context another = new_context(physical, capabilities.subgroup_size != 0);
                if (!floats.f32) another.preserved_floats = {};  // It must compile the same code.
                return open(std::move(another));
              }};
}

std::vector<Adapter> vulkan_adapters() {
  using namespace vulkan;
  const auto handles = enumerated<VkPhysicalDevice>([](uint32_t* count, VkPhysicalDevice* items) {
    check(api().vkEnumeratePhysicalDevices(instance(), count, items), "listing devices");
  });
  return usable(handles, adapter_of, "Vulkan has no devices");
}

}  // namespace anyattn::drivers
