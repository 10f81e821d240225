// These tests cover the ways in which vendors' Vulkan differs, by editing what the device says of itself.
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <string_view>
#include <tuple>
#include <vector>

#include "tests/shader/vulkan_fixture.hpp"

namespace anyattn::tests {
namespace {

using Edit = void (*)(VkBaseOutStructure&);

// Applies `edit` to each struct of extended properties while it lives.
Replaced<PFN_vkGetPhysicalDeviceProperties2> edited_properties(Edit edit) {
  static Edit current = nullptr;
  current = edit;
  return {&Api::vkGetPhysicalDeviceProperties2, [](VkPhysicalDevice device, VkPhysicalDeviceProperties2* all) {
            Replaced<PFN_vkGetPhysicalDeviceProperties2>::real(device, all);
            for (auto* link = static_cast<VkBaseOutStructure*>(all->pNext); link != nullptr; link = link->pNext) {
              current(*link);
            }
          }};
}

template <VkDriverId kDriver, VkBool32 kIsRdna3>
bool has_matrices_as() {
  const auto edited = edited_properties([](VkBaseOutStructure& link) {
    if (link.sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES) {
      reinterpret_cast<VkPhysicalDeviceVulkan12Properties&>(link).driverID = kDriver;
    } else if (link.sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES) {
      reinterpret_cast<VkPhysicalDeviceVulkan13Properties&>(link)
          .integerDotProduct4x8BitPackedMixedSignednessAccelerated = kIsRdna3;
    }
  });
  return !drivers::vulkan_adapters().front().capabilities.subgroup_matrices.empty();
}

TEST_F(Vulkan, MatricesThatAmdsOwnDriversEmulateAreLeftOut) {
  if (offered.subgroup_matrices.empty() && !has_lavapipe()) GTEST_SKIP() << "the device has no cooperative matrices";
  EXPECT_FALSE((has_matrices_as<VK_DRIVER_ID_AMD_PROPRIETARY, VK_FALSE>()));
  EXPECT_FALSE((has_matrices_as<VK_DRIVER_ID_AMD_OPEN_SOURCE, VK_FALSE>()));
  EXPECT_TRUE((has_matrices_as<VK_DRIVER_ID_AMD_PROPRIETARY, VK_TRUE>()));
  EXPECT_TRUE((has_matrices_as<VK_DRIVER_ID_MESA_RADV, VK_FALSE>()));
}

// The validation layer runs spirv-val on each module.
TEST_F(Vulkan, ShadersAskToKeepInfinitiesOnlyWhereTheyMay) {
  static std::atomic<bool> has_asked = false;
  const Replaced watched(&Api::vkCreateShaderModule, [](VkDevice owner, const VkShaderModuleCreateInfo* info,
                                                        const VkAllocationCallbacks* allocator,
                                                        VkShaderModule* module) {
    constexpr std::array<uint32_t, 2> kPreserveF32 = {4461, 32};
    has_asked = !std::ranges::search(std::span(info->pCode, info->codeSize / sizeof(uint32_t)), kPreserveF32).empty();
    return Replaced<PFN_vkCreateShaderModule>::real(owner, info, allocator, module);
  });
  const auto asks = [&] {
    const Problem problem(start(), {.name = "few", .sizes = {1, 1, 2, 9}});
    problem.run(Pass::forward);
    EXPECT_EQ(problem.faults(Pass::forward), "");
    return has_asked.load();
  };
  if (has_lavapipe()) {
    EXPECT_TRUE(asks());
  }
  const auto edited = edited_properties([](VkBaseOutStructure& link) {
    if (link.sType != VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FLOAT_CONTROLS_PROPERTIES) return;
    reinterpret_cast<VkPhysicalDeviceFloatControlsProperties&>(link).shaderSignedZeroInfNanPreserveFloat32 = VK_FALSE;
  });
  EXPECT_FALSE(asks());
}

// MoltenVK is such a device. The one here lacks the extension, so its driver is not told of it.
TEST_F(Vulkan, APortabilitySubsetIsEnabledWhereItIsOffered) {
  static constexpr VkExtensionProperties kSubset = {"VK_KHR_portability_subset", 1};
  static int times_enabled = 0;
  const Replaced watched(&Api::vkCreateDevice, [](VkPhysicalDevice physical, const VkDeviceCreateInfo* given,
                                                  const VkAllocationCallbacks* allocator, VkDevice* made) {
    std::vector<const char*> names(given->ppEnabledExtensionNames,
                                   given->ppEnabledExtensionNames + given->enabledExtensionCount);
    times_enabled = static_cast<int>(std::erase(names, std::string_view(kSubset.extensionName)));
    VkDeviceCreateInfo info = *given;
    info.enabledExtensionCount = names.size();
    info.ppEnabledExtensionNames = names.data();
    return Replaced<PFN_vkCreateDevice>::real(physical, &info, allocator, made);
  });
  if (!has_lavapipe()) GTEST_SKIP() << "the device may need the extension";
  std::ignore = start();
  EXPECT_EQ(times_enabled, 0);

  const Replaced offering(&Api::vkEnumerateDeviceExtensionProperties,
                          [](VkPhysicalDevice, const char*, uint32_t* count, VkExtensionProperties* items) {
                            *count = 1;
                            if (items != nullptr) *items = kSubset;
                            return VK_SUCCESS;
                          });
  const Problem problem(start(), {.name = "few", .sizes = {1, 1, 2, 9}});
  problem.run(Pass::forward);
  EXPECT_EQ(problem.faults(Pass::forward), "");
  EXPECT_EQ(times_enabled, 1);
}

TEST_F(Vulkan, TheLoaderIsTheFirstOfItsNamesThatLoads) {
  const std::string present = drivers::vulkan::loader_files().front();
  EXPECT_NE(drivers::load_library({"libabsent.so", present}, "it")("vkCreateInstance"), nullptr);
  const auto load_neither = [] { drivers::load_library({"libabsent.so", "libmissing.so"}, "it"); };
  EXPECT_THAT(load_neither, testing::ThrowsMessage<core::Error>(testing::HasSubstr("it did not load: libabsent.so")));
}

drivers::Adapter adapter_with_few_allocations() {
  const Replaced few(&Api::vkGetPhysicalDeviceProperties, [](VkPhysicalDevice device, VkPhysicalDeviceProperties* all) {
    Replaced<PFN_vkGetPhysicalDeviceProperties>::real(device, all);
    all->limits.maxMemoryAllocationCount = 4;
  });
  return drivers::vulkan_adapters().front();
}

TEST_F(Vulkan, SmallBuffersOutnumberTheAllocationsAndKeepApart) {
  adapter = adapter_with_few_allocations();
  const Device device = start();
  const auto values_of = [](size_t number) { return std::vector<float>(1 + number * 37 % 500, number); };
  std::vector<Tensor> tensors(300);
  for (const size_t step : {1, 2, 3}) {  // Later rounds fill the gaps that they make.
    for (size_t number = 0; number < tensors.size(); number += step) tensors[number] = {};
    for (size_t number = 0; number < tensors.size(); number += step) {
      const std::vector<float> values = values_of(number);
      tensors[number] = Tensor::from_host(device, values, {std::ssize(values)});
    }
  }
  for (size_t number = 0; number < tensors.size(); ++number) ASSERT_EQ(tensors[number].to_host(), values_of(number));
}

TEST_F(Vulkan, TheLimitOnAllocationsIsAnErrorAndFreedMemoryIsJoined) {
  adapter = adapter_with_few_allocations();
  const Device device = start();
  const auto count_that_fit = [&](size_t bytes) {
    std::vector<Buffer> buffers;
    const auto fill = [&] {
      while (buffers.size() < 1000) buffers.emplace_back(device, bytes);
    };
    EXPECT_EQ(refusal(fill, ANYATTN_OUT_OF_MEMORY), "this Vulkan device allows only 4 allocations at a time");
    return buffers.size();
  };
  // One allocation stages copies, and each of the others is a block of 32 MiB, or a large buffer.
  EXPECT_EQ(count_that_fit(9 << 20), 3);
  EXPECT_EQ(count_that_fit(1 << 20), 96);
  EXPECT_EQ(count_that_fit(8 << 20), 12);
}

}  // namespace
}  // namespace anyattn::tests
