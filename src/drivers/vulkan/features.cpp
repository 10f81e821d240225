#include "drivers/vulkan/features.hpp"

#include <algorithm>
#include <optional>
#include <string_view>

namespace anyattn::drivers::vulkan {
namespace {

class Extensions {
 public:
  explicit Extensions(VkPhysicalDevice device)
      : all_(enumerated<VkExtensionProperties>([&](uint32_t* count, VkExtensionProperties* items) {
          check(api().vkEnumerateDeviceExtensionProperties(device, nullptr, count, items), "listing extensions");
        })) {}

  [[nodiscard]] bool has(std::string_view name) const {
    return std::ranges::any_of(all_, [&](const VkExtensionProperties& each) { return name == each.extensionName; });
  }

 private:
  std::vector<VkExtensionProperties> all_;
};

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

uint32_t compute_units_of(VkPhysicalDevice device) {
  const Extensions extensions(device);
  if (extensions.has(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) {
    return properties_of<VkPhysicalDeviceShaderSMBuiltinsPropertiesNV>(
               device, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV)
        .shaderSMCount;
  }
  if (extensions.has(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) {
    return properties_of<VkPhysicalDeviceShaderCoreProperties2AMD>(
               device, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD)
        .activeComputeUnitCount;
  }
  return 0;
}

// Returns 0 unless every core feature that the matrix kernels need is enabled.
uint32_t fixed_subgroup_size(VkPhysicalDevice device, const VkDeviceCreateInfo& enabled) {
  const auto core11 =
      found_in<VkPhysicalDeviceVulkan11Features>(enabled, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES);
  const auto core12 =
      found_in<VkPhysicalDeviceVulkan12Features>(enabled, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES);
  const auto core13 =
      found_in<VkPhysicalDeviceVulkan13Features>(enabled, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES);
  if (!all_of({core11.storageBuffer16BitAccess, core11.uniformAndStorageBuffer16BitAccess, core12.shaderFloat16,
               core12.vulkanMemoryModel, core12.vulkanMemoryModelDeviceScope, core13.subgroupSizeControl,
               core13.computeFullSubgroups})) {
    return 0;
  }
  const auto floats = properties_of<VkPhysicalDeviceVulkan12Properties>(
      device, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
  if (floats.shaderRoundingModeRTEFloat16 == VK_FALSE) return 0;
  const auto sizes = properties_of<VkPhysicalDeviceVulkan13Properties>(
      device, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES);
  if ((sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) == 0) return 0;
  return std::clamp(32U, sizes.minSubgroupSize, sizes.maxSubgroupSize);
}

// AMD's own drivers offer cooperative matrices on GPUs that have no matrix units, and emulate them slowly. No property
// names the architecture, but dot products of mixed signs came with those units, in RDNA3.
bool emulates_matrices(VkPhysicalDevice device) {
  const VkDriverId driver =
      properties_of<VkPhysicalDeviceVulkan12Properties>(device, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES)
          .driverID;
  if (driver != VK_DRIVER_ID_AMD_PROPRIETARY && driver != VK_DRIVER_ID_AMD_OPEN_SOURCE) return false;
  return properties_of<VkPhysicalDeviceVulkan13Properties>(device,
                                                           VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES)
             .integerDotProduct4x8BitPackedMixedSignednessAccelerated == VK_FALSE;
}

class MatrixShapes {
 public:
  MatrixShapes(VkInstance instance, VkPhysicalDevice device, const VkDeviceCreateInfo& enabled)
      : instance_(instance), device_(device), enabled_(enabled) {}

  void add_to(Capabilities& capabilities) const {
    const auto matrix = found_in<VkPhysicalDeviceCooperativeMatrixFeaturesKHR>(
        enabled_, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR);
    if (matrix.cooperativeMatrix == VK_FALSE) return;
    for (const auto& shape :
         listed<VkCooperativeMatrixPropertiesKHR>("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR",
                                                  VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR)) {
      if (const auto input = input_of(shape, VK_SCOPE_SUBGROUP_KHR)) {
        capabilities.subgroup_matrices.push_back({shape.MSize, shape.NSize, shape.KSize, *input});
      }
    }

    const auto more = found_in<VkPhysicalDeviceCooperativeMatrix2FeaturesNV>(
        enabled_, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_2_FEATURES_NV);
    if (!all_of({more.cooperativeMatrixWorkgroupScope, more.cooperativeMatrixFlexibleDimensions,
                 more.cooperativeMatrixReductions, more.cooperativeMatrixConversions,
                 more.cooperativeMatrixPerElementOperations, more.cooperativeMatrixTensorAddressing})) {
      return;
    }
    for (const auto& shape : listed<VkCooperativeMatrixFlexibleDimensionsPropertiesNV>(
             "vkGetPhysicalDeviceCooperativeMatrixFlexibleDimensionsPropertiesNV",
             VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_FLEXIBLE_DIMENSIONS_PROPERTIES_NV)) {
      if (const auto input = input_of(shape, VK_SCOPE_WORKGROUP_KHR)) {
        capabilities.group_matrices.push_back(
            {{shape.MGranularity, shape.NGranularity, shape.KGranularity, *input}, shape.workgroupInvocations});
      }
    }
  }

 private:
  template <class Shape>
  [[nodiscard]] std::vector<Shape> listed(const char* function, VkStructureType type) const {
    const auto list = reinterpret_cast<VkResult (*)(VkPhysicalDevice, uint32_t*, Shape*)>(
        api().vkGetInstanceProcAddr(instance_, function));
    if (list == nullptr) return {};
    return enumerated<Shape>(
        [&](uint32_t* count, Shape* items) { check(list(device_, count, items), "listing matrix shapes"); },
        {.sType = type, .scope = VK_SCOPE_SUBGROUP_KHR});
  }

  template <class Shape>
  [[nodiscard]] std::optional<MatrixInput> input_of(const Shape& shape, VkScopeKHR scope) const {
    if (shape.scope != scope || shape.AType != shape.BType || shape.CType != VK_COMPONENT_TYPE_FLOAT32_KHR ||
        shape.ResultType != VK_COMPONENT_TYPE_FLOAT32_KHR) {
      return std::nullopt;
    }
    if (shape.AType == VK_COMPONENT_TYPE_FLOAT16_KHR) return MatrixInput::f16;
    const auto bf16 = found_in<VkPhysicalDeviceShaderBfloat16FeaturesKHR>(
        enabled_, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR);
    if (shape.AType == VK_COMPONENT_TYPE_BFLOAT16_KHR &&
        all_of({bf16.shaderBFloat16Type, bf16.shaderBFloat16CooperativeMatrix})) {
      return MatrixInput::bf16;
    }
    return std::nullopt;
  }

  VkInstance instance_;
  VkPhysicalDevice device_;
  const VkDeviceCreateInfo& enabled_;
};

}  // namespace

Features::Features(VkPhysicalDevice device, bool with_matrices) {
  VkPhysicalDeviceProperties properties{};
  api().vkGetPhysicalDeviceProperties(device, &properties);
  const Extensions offered(device);
  if (offered.has(VK_KHR_SHADER_FLOAT_CONTROLS_EXTENSION_NAME)) {
    extensions_.push_back(VK_KHR_SHADER_FLOAT_CONTROLS_EXTENSION_NAME);
  }
  if (!with_matrices || properties.apiVersion < VK_API_VERSION_1_3 ||
      !offered.has(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME)) {
    return;
  }

  const auto link = [&](auto& features, const char* extension = nullptr) {
    if (extension != nullptr && !offered.has(extension)) return;
    if (extension != nullptr) extensions_.push_back(extension);
    features.pNext = chain_;
    chain_ = &features;
  };
  link(core11_);
  link(core12_);
  link(core13_);
  link(matrix_, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
  link(matrix2_, VK_NV_COOPERATIVE_MATRIX_2_EXTENSION_NAME);
  link(bf16_, VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME);
  VkPhysicalDeviceFeatures2 all{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = chain_};
  api().vkGetPhysicalDeviceFeatures2(device, &all);

  // The other features are of no use, and some cost time.
  core11_ = {.sType = core11_.sType,
             .pNext = core11_.pNext,
             .storageBuffer16BitAccess = core11_.storageBuffer16BitAccess,
             .uniformAndStorageBuffer16BitAccess = core11_.uniformAndStorageBuffer16BitAccess};
  core12_ = {.sType = core12_.sType,
             .pNext = core12_.pNext,
             .shaderFloat16 = core12_.shaderFloat16,
             .shaderSubgroupExtendedTypes = core12_.shaderSubgroupExtendedTypes,
             .vulkanMemoryModel = core12_.vulkanMemoryModel,
             .vulkanMemoryModelDeviceScope = core12_.vulkanMemoryModelDeviceScope};
  core13_ = {.sType = core13_.sType,
             .pNext = core13_.pNext,
             .subgroupSizeControl = core13_.subgroupSizeControl,
             .computeFullSubgroups = core13_.computeFullSubgroups,
             .maintenance4 = core13_.maintenance4};
  matrix_.cooperativeMatrixRobustBufferAccess = VK_FALSE;
}

VkDeviceCreateInfo Features::request() const {
  return {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
          .pNext = chain_,
          .enabledExtensionCount = static_cast<uint32_t>(extensions_.size()),
          .ppEnabledExtensionNames = extensions_.data()};
}

Capabilities capabilities_of(VkInstance instance, VkPhysicalDevice device, const VkDeviceCreateInfo& enabled) {
  VkPhysicalDeviceProperties properties{};
  api().vkGetPhysicalDeviceProperties(device, &properties);
  const VkPhysicalDeviceLimits& limits = properties.limits;
  Capabilities capabilities{
      .kind = kind_of(properties.deviceType),
      .language = Language::spirv,
      .binding_bytes = limits.maxStorageBufferRange,
      .shared_bytes = limits.maxComputeSharedMemorySize,
      .max_threads = std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
      .compute_units = compute_units_of(device),
      .subgroup_size = fixed_subgroup_size(device, enabled)};
  if (capabilities.subgroup_size != 0 && !emulates_matrices(device)) {
    MatrixShapes(instance, device, enabled).add_to(capabilities);
  }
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
