#include "drivers/vulkan/features.hpp"

#include <algorithm>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "drivers/apple.hpp"

namespace anyattn::drivers::vulkan {
namespace {

bool has_extension(VkPhysicalDevice device, std::string_view name) {
  const auto all = enumerated<VkExtensionProperties>([&](uint32_t* count, VkExtensionProperties* items) {
    check(api().vkEnumerateDeviceExtensionProperties(device, nullptr, count, items), "listing extensions");
  });
  return std::ranges::any_of(all, [&](const VkExtensionProperties& each) { return name == each.extensionName; });
}

// Returns the struct of this type in the chain, or one that is all false if the chain lacks it.
template <class Struct>
Struct found_in(const VkDeviceCreateInfo& info, VkStructureType type) {
  for (const auto* link = static_cast<const VkBaseInStructure*>(info.pNext); link != nullptr; link = link->pNext) {
    if (link->sType == type) return *reinterpret_cast<const Struct*>(link);
  }
  return {};
}

template <class Struct>
Struct properties_of(VkPhysicalDevice device, VkStructureType type) {
  Struct wanted{.sType = type};  // NOLINT(bugprone-invalid-enum-default-initialization): The driver fills it in.
  VkPhysicalDeviceProperties2 all{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &wanted};
  api().vkGetPhysicalDeviceProperties2(device, &all);
  return wanted;
}

bool all_of(std::initializer_list<VkBool32> flags) { return std::ranges::count(flags, VK_FALSE) == 0; }

Kind kind_of(VkPhysicalDeviceType type) {
  if (type == VK_PHYSICAL_DEVICE_TYPE_CPU) return Kind::software;
  return type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? Kind::discrete : Kind::integrated;
}

// They are all 0 except on NVIDIA's GPUs.
VkPhysicalDeviceShaderSMBuiltinsPropertiesNV multiprocessors_of(VkPhysicalDevice device) {
  if (!has_extension(device, VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) return {};
  return properties_of<VkPhysicalDeviceShaderSMBuiltinsPropertiesNV>(
      device, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV);
}

uint32_t compute_units_of(const Physical& physical) {
  VkPhysicalDevice device = physical.handle;
  if (const uint32_t count = multiprocessors_of(device).shaderSMCount; count != 0) return count;
  if (has_extension(device, VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) {
    return properties_of<VkPhysicalDeviceShaderCoreProperties2AMD>(
               device, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD)
        .activeComputeUnitCount;
  }
  return cores_of_large_apple_gpu(physical.properties.deviceName);
}

// Tells whether every core feature that the matrix kernels need is enabled.
bool has_core_features(const VkDeviceCreateInfo& enabled) {
  const auto core11 =
      found_in<VkPhysicalDeviceVulkan11Features>(enabled, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES);
  const auto core12 =
      found_in<VkPhysicalDeviceVulkan12Features>(enabled, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES);
  const auto core13 =
      found_in<VkPhysicalDeviceVulkan13Features>(enabled, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES);
  return all_of({core11.storageBuffer16BitAccess, core11.uniformAndStorageBuffer16BitAccess, core12.shaderFloat16,
                 core12.vulkanMemoryModel, core12.vulkanMemoryModelDeviceScope, core13.subgroupSizeControl,
                 core13.computeFullSubgroups});
}

// AMD's own drivers offer cooperative matrices on GPUs that have no matrix units, and emulate them slowly. No property
// names the architecture, but dot products of mixed signs came with those units, in RDNA3.
bool emulates_matrices(VkDriverId driver, const VkPhysicalDeviceVulkan13Properties& core13) {
  return (driver == VK_DRIVER_ID_AMD_PROPRIETARY || driver == VK_DRIVER_ID_AMD_OPEN_SOURCE) &&
         core13.integerDotProduct4x8BitPackedMixedSignednessAccelerated == VK_FALSE;
}

std::vector<VkCooperativeMatrixPropertiesKHR> matrix_shapes(VkInstance instance, VkPhysicalDevice device) {
  using Shape = VkCooperativeMatrixPropertiesKHR;
  const auto list = reinterpret_cast<PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR>(
      api().vkGetInstanceProcAddr(instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
  if (list == nullptr) return {};
  return enumerated<Shape>(
      [&](uint32_t* count, Shape* items) { check(list(device, count, items), "listing matrix shapes"); },
      {.sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR, .scope = VK_SCOPE_SUBGROUP_KHR});
}

// Returns nothing for a shape that the kernels cannot use.
std::optional<core::DType> input_of(const VkCooperativeMatrixPropertiesKHR& shape, const VkDeviceCreateInfo& enabled) {
  if (shape.scope != VK_SCOPE_SUBGROUP_KHR || shape.AType != shape.BType ||
      shape.CType != VK_COMPONENT_TYPE_FLOAT32_KHR || shape.ResultType != VK_COMPONENT_TYPE_FLOAT32_KHR) {
    return std::nullopt;
  }
  if (shape.AType == VK_COMPONENT_TYPE_FLOAT16_KHR) return core::DType::f16;
  const auto bf16 = found_in<VkPhysicalDeviceShaderBfloat16FeaturesKHR>(
      enabled, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR);
  if (shape.AType == VK_COMPONENT_TYPE_BFLOAT16_KHR &&
      all_of({bf16.shaderBFloat16Type, bf16.shaderBFloat16CooperativeMatrix})) {
    return core::DType::bf16;
  }
  return std::nullopt;
}

void add_matrices(Capabilities& capabilities, VkInstance instance, VkPhysicalDevice device,
                  const VkDeviceCreateInfo& enabled) {
  const auto matrix = found_in<VkPhysicalDeviceCooperativeMatrixFeaturesKHR>(
      enabled, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR);
  if (matrix.cooperativeMatrix == VK_FALSE) return;
  for (const auto& shape : matrix_shapes(instance, device)) {
    if (const auto input = input_of(shape, enabled)) {
      capabilities.subgroup_matrices.push_back({shape.MSize, shape.NSize, shape.KSize, *input});
    }
  }
}

}  // namespace

void with_useful_features(const Physical& physical, bool with_matrices,
                          const std::function<void(const VkDeviceCreateInfo&)>& use) {
  VkPhysicalDeviceVulkan11Features core11{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
  VkPhysicalDeviceVulkan12Features core12{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan13Features core13{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrix{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
  VkPhysicalDeviceShaderBfloat16FeaturesKHR bf16{.sType =
                                                     VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR};
  VkPhysicalDeviceFeatures2 all{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  const auto link = [&](auto& features) { features.pNext = std::exchange(all.pNext, &features); };
  std::vector<const char*> extensions;
  const auto try_to_add = [&](const char* extension) {
    const bool is_offered = has_extension(physical.handle, extension);
    if (is_offered) extensions.push_back(extension);
    return is_offered;
  };

  // A device that offers this must be started with it. The kernels use nothing that such a device may lack.
  try_to_add("VK_KHR_portability_subset");
  try_to_add(VK_KHR_SHADER_FLOAT_CONTROLS_EXTENSION_NAME);
  if (with_matrices && physical.properties.apiVersion >= VK_API_VERSION_1_3 &&
      try_to_add(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME)) {
    link(core11);
    link(core12);
    link(core13);
    link(matrix);
    if (try_to_add(VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME)) link(bf16);
    api().vkGetPhysicalDeviceFeatures2(physical.handle, &all);
  }

  // The other features are of no use, and some cost time.
  core11 = {.sType = core11.sType,
            .pNext = core11.pNext,
            .storageBuffer16BitAccess = core11.storageBuffer16BitAccess,
            .uniformAndStorageBuffer16BitAccess = core11.uniformAndStorageBuffer16BitAccess};
  core12 = {.sType = core12.sType,
            .pNext = core12.pNext,
            .shaderFloat16 = core12.shaderFloat16,
            .shaderSubgroupExtendedTypes = core12.shaderSubgroupExtendedTypes,
            .vulkanMemoryModel = core12.vulkanMemoryModel,
            .vulkanMemoryModelDeviceScope = core12.vulkanMemoryModelDeviceScope};
  core13 = {.sType = core13.sType,
            .pNext = core13.pNext,
            .subgroupSizeControl = core13.subgroupSizeControl,
            .computeFullSubgroups = core13.computeFullSubgroups,
            .maintenance4 = core13.maintenance4};
  matrix.cooperativeMatrixRobustBufferAccess = VK_FALSE;
  use({.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
       .pNext = all.pNext,
       .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
       .ppEnabledExtensionNames = extensions.data()});
}

Capabilities capabilities_of(VkInstance instance, const Physical& physical, const VkDeviceCreateInfo& enabled) {
  const VkPhysicalDeviceLimits& limits = physical.properties.limits;
  Capabilities capabilities{
      .kind = kind_of(physical.properties.deviceType),
      .language = Language::spirv,
      .binding_bytes = limits.maxStorageBufferRange,
      .shared_bytes = limits.maxComputeSharedMemorySize,
      .max_threads = std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
      .compute_units = compute_units_of(physical)};
  if (!has_core_features(enabled)) return capabilities;
  const auto core12 = properties_of<VkPhysicalDeviceVulkan12Properties>(
      physical.handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
  const auto core13 = properties_of<VkPhysicalDeviceVulkan13Properties>(
      physical.handle, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES);
  if (core12.shaderRoundingModeRTEFloat16 == VK_FALSE) return capabilities;
  if ((core13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) == 0) return capabilities;
  capabilities.subgroup_size = std::clamp(32U, core13.minSubgroupSize, core13.maxSubgroupSize);
  if (!emulates_matrices(core12.driverID, core13)) add_matrices(capabilities, instance, physical.handle, enabled);
  capabilities.has_nvidia_layout = core12.driverID == VK_DRIVER_ID_NVIDIA_PROPRIETARY;
  // Of NVIDIA's GPUs with matrix units, only those for data centres hold 64 warps. The others are at most half as fast.
  capabilities.has_fast_matrices = multiprocessors_of(physical.handle).shaderWarpsPerSM >= 64;
  return capabilities;
}

// The mode needs the extension, or Vulkan 1.2. An instance does not tell its version, but that struct shows it.
PreservedFloats preserved_floats_of(VkPhysicalDevice device, const VkDeviceCreateInfo& enabled) {
  constexpr VkStructureType kCore12 = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES;
  const std::span extensions(enabled.ppEnabledExtensionNames, enabled.enabledExtensionCount);
  if (std::ranges::count(extensions, std::string_view(VK_KHR_SHADER_FLOAT_CONTROLS_EXTENSION_NAME)) == 0 &&
      found_in<VkPhysicalDeviceVulkan12Features>(enabled, kCore12).sType != kCore12) {
    return {};
  }
  const auto floats = properties_of<VkPhysicalDeviceFloatControlsProperties>(
      device, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FLOAT_CONTROLS_PROPERTIES);
  return {.f16 = floats.shaderSignedZeroInfNanPreserveFloat16 == VK_TRUE,
          .f32 = floats.shaderSignedZeroInfNanPreserveFloat32 == VK_TRUE};
}

}  // namespace anyattn::drivers::vulkan
