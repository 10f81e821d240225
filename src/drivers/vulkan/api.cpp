#include "drivers/vulkan/api.hpp"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "core/error.hpp"

namespace anyattn::drivers::vulkan {
namespace {

// This holds the first of the validation layer's findings that has not yet been thrown. It is never destroyed.
std::mutex finding_mutex;
std::string& first_finding() {
  static auto* const text = new std::string;
  return *text;
}

VKAPI_ATTR VkBool32 VKAPI_CALL on_finding(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/,
                                          VkDebugUtilsMessageTypeFlagsEXT /*type*/,
                                          const VkDebugUtilsMessengerCallbackDataEXT* data, void* /*user*/) {
  const std::scoped_lock lock(finding_mutex);
  if (first_finding().empty()) first_finding() = data->pMessage;
  return VK_FALSE;
}

void listen_for_findings(VkInstance validated) {
  const VkDebugUtilsMessengerCreateInfoEXT info{.sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
                                                .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
                                                .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
                                                .pfnUserCallback = on_finding};
  const auto create = reinterpret_cast<PFN_vkCreateDebugUtilsMessengerEXT>(
      api().vkGetInstanceProcAddr(validated, "vkCreateDebugUtilsMessengerEXT"));
  VkDebugUtilsMessengerEXT messenger = VK_NULL_HANDLE;
  check(create(validated, &info, nullptr, &messenger), "listening to the validation layer");
}

bool offers(std::string_view extension) {
  const auto all = enumerated<VkExtensionProperties>([](uint32_t* count, VkExtensionProperties* items) {
    check(api().vkEnumerateInstanceExtensionProperties(nullptr, count, items), "starting");
  });
  return std::ranges::any_of(all, [&](const VkExtensionProperties& each) { return extension == each.extensionName; });
}

VkInstance create_instance() {
  const VkApplicationInfo application{
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "anyattn", .apiVersion = VK_API_VERSION_1_3};
  const char* const layer = "VK_LAYER_KHRONOS_validation";
  std::vector<const char*> extensions;
  if (is_validating()) extensions.push_back(VK_EXT_DEBUG_UTILS_EXTENSION_NAME);
  // The loader hides a driver that is not fully conformant, such as MoltenVK, from an instance that does not ask.
  VkInstanceCreateFlags flags = 0;
  if (offers(VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME)) {
    extensions.push_back(VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME);
    flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
  }
  const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                  .flags = flags,
                                  .pApplicationInfo = &application,
                                  .enabledLayerCount = is_validating() ? 1U : 0U,
                                  .ppEnabledLayerNames = &layer,
                                  .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                  .ppEnabledExtensionNames = extensions.data()};
  VkInstance created = VK_NULL_HANDLE;
  check(api().vkCreateInstance(&info, nullptr, &created), "starting");
  if (is_validating()) listen_for_findings(created);
  return created;
}

std::string meaning_of(VkResult result) {
  switch (result) {
    case VK_ERROR_OUT_OF_HOST_MEMORY: return "the host is out of memory";
    case VK_ERROR_OUT_OF_DEVICE_MEMORY: return "the device is out of memory";
    case VK_ERROR_TOO_MANY_OBJECTS: return "the device allows no more allocations";
    case VK_ERROR_DEVICE_LOST: return "the device is lost";
    case VK_ERROR_INCOMPATIBLE_DRIVER: return "no driver is installed";
    case VK_ERROR_INITIALIZATION_FAILED: return "no driver could start";
    case VK_ERROR_LAYER_NOT_PRESENT: return "ANYATTN_VULKAN_VALIDATION is set, but the validation layer did not load";
    default: return fmt::format("VkResult {}", static_cast<int>(result));
  }
}

}  // namespace

std::vector<std::string> loader_files() {
#ifdef _WIN32
  return {"vulkan-1.dll"};
#elif defined(__APPLE__)
  // macOS searches neither the Vulkan SDK's folder nor Homebrew's. MoltenVK also serves without a loader.
  return {"libvulkan.1.dylib", "/usr/local/lib/libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib",
          "libMoltenVK.dylib", "/usr/local/lib/libMoltenVK.dylib", "/opt/homebrew/lib/libMoltenVK.dylib"};
#elif defined(__ANDROID__)
  return {"libvulkan.so"};
#else
  return {"libvulkan.so.1"};
#endif
}

const Api& api() {
  static const Api* const loaded = new Api;
  return *loaded;
}

VkInstance instance() {
  static VkInstance only = create_instance();
  return only;
}

bool is_validating() {
  static const bool asked = [] {
    const char* setting = std::getenv("ANYATTN_VULKAN_VALIDATION");
    return setting != nullptr && std::string_view(setting) == "1";
  }();
  return asked;
}

void check(VkResult result, const char* doing) {
  if (result < VK_SUCCESS) {
    const bool lacks_memory = result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY ||
                              result == VK_ERROR_TOO_MANY_OBJECTS;
    throw core::Error(lacks_memory ? ANYATTN_OUT_OF_MEMORY : ANYATTN_DEVICE_ERROR,
                      fmt::format("Vulkan failed in {}: {}", doing, meaning_of(result)));
  }
  if (!is_validating()) return;
  const std::scoped_lock lock(finding_mutex);
  if (const std::string finding = std::exchange(first_finding(), {}); !finding.empty()) {
    throw core::Error(ANYATTN_INTERNAL_ERROR, "Vulkan's validation layer says: " + finding);
  }
}

}  // namespace anyattn::drivers::vulkan
