// Stands in for an engine that has a Vulkan device of its own. Nothing here involves anyattn.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include <span>
#include <stdexcept>
#include <string>
#include <vector>

inline void* vulkan_function(const char* name) {
#ifdef _WIN32
  static const HMODULE loader = LoadLibraryW(L"vulkan-1.dll");
  if (loader != nullptr) return reinterpret_cast<void*>(GetProcAddress(loader, name));
#else
  static void* const loader = dlopen("libvulkan.so.1", RTLD_NOW);
  if (loader != nullptr) return dlsym(loader, name);
#endif
  throw std::runtime_error("Vulkan has no device: its loader is missing");
}

#define VK(name) reinterpret_cast<PFN_vk##name>(vulkan_function("vk" #name))

inline void require(VkResult result, const char* otherwise = "Vulkan failed") {
  if (result < VK_SUCCESS) throw std::runtime_error(otherwise + (": VkResult " + std::to_string(result)));
}

struct MappedBuffer {
  VkBuffer buffer = VK_NULL_HANDLE;
  VkDeviceMemory memory = VK_NULL_HANDLE;
  std::span<float> values;
};

// Opens the first Vulkan device, with one queue and one command buffer.
class Engine {
 public:
  Engine() {
    const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_1};
    const VkInstanceCreateInfo wish{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
    require(VK(CreateInstance)(&wish, nullptr, &instance), "Vulkan has no device");
    uint32_t count = 1;
    require(VK(EnumeratePhysicalDevices)(instance, &count, &physical_device), "Vulkan has no device");
    if (count == 0) throw std::runtime_error("Vulkan has no device");
    create_device();

    const VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                       .queueFamilyIndex = queue_family};
    require(VK(CreateCommandPool)(device, &pool, nullptr, &pool_));
    const VkCommandBufferAllocateInfo one{
        .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = pool_, .commandBufferCount = 1};
    require(VK(AllocateCommandBuffers)(device, &one, &commands));
  }

  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  ~Engine() {
    for (const MappedBuffer& each : buffers_) {
      VK(DestroyBuffer)(device, each.buffer, nullptr);
      VK(FreeMemory)(device, each.memory, nullptr);
    }
    VK(DestroyCommandPool)(device, pool_, nullptr);
    VK(DestroyDevice)(device, nullptr);
    VK(DestroyInstance)(instance, nullptr);
  }

  MappedBuffer buffer_of(size_t floats) {
    MappedBuffer& made = buffers_.emplace_back();
    const VkBufferCreateInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                  .size = floats * sizeof(float),
                                  .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT};
    require(VK(CreateBuffer)(device, &info, nullptr, &made.buffer));
    VkMemoryRequirements needs{};
    VK(GetBufferMemoryRequirements)(device, made.buffer, &needs);
    const VkMemoryAllocateInfo allocation{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                          .allocationSize = needs.size,
                                          .memoryTypeIndex = coherent_type(needs.memoryTypeBits)};
    require(VK(AllocateMemory)(device, &allocation, nullptr, &made.memory));
    require(VK(BindBufferMemory)(device, made.buffer, made.memory, 0));
    void* mapped = nullptr;
    require(VK(MapMemory)(device, made.memory, 0, VK_WHOLE_SIZE, 0, &mapped));
    made.values = {static_cast<float*>(mapped), floats};
    return made;
  }

  void begin() const {
    const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    require(VK(BeginCommandBuffer)(commands, &info));
  }

  // Ends the command buffer with a barrier that lets the host read what shaders wrote.
  void end() const {
    const VkMemoryBarrier barrier{.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                  .srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT,
                                  .dstAccessMask = VK_ACCESS_HOST_READ_BIT};
    VK(CmdPipelineBarrier)(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &barrier,
                           0, nullptr, 0, nullptr);
    require(VK(EndCommandBuffer)(commands));
  }

  void submit_and_wait() const {
    const VkSubmitInfo info{
        .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands};
    require(VK(QueueSubmit)(queue, 1, &info, VK_NULL_HANDLE));
    require(VK(QueueWaitIdle)(queue));
  }

  VkInstance instance = VK_NULL_HANDLE;
  VkPhysicalDevice physical_device = VK_NULL_HANDLE;
  VkDevice device = VK_NULL_HANDLE;
  VkQueue queue = VK_NULL_HANDLE;
  uint32_t queue_family = 0;
  VkCommandBuffer commands = VK_NULL_HANDLE;

 private:
  void create_device() {
    uint32_t count = 0;
    VK(GetPhysicalDeviceQueueFamilyProperties)(physical_device, &count, nullptr);
    std::vector<VkQueueFamilyProperties> families(count);
    VK(GetPhysicalDeviceQueueFamilyProperties)(physical_device, &count, families.data());
    while ((families.at(queue_family).queueFlags & VK_QUEUE_COMPUTE_BIT) == 0) ++queue_family;
    const float priority = 1;
    const VkDeviceQueueCreateInfo queues{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                         .queueFamilyIndex = queue_family,
                                         .queueCount = 1,
                                         .pQueuePriorities = &priority};
    const VkDeviceCreateInfo info{
        .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, .queueCreateInfoCount = 1, .pQueueCreateInfos = &queues};
    require(VK(CreateDevice)(physical_device, &info, nullptr, &device));
    VK(GetDeviceQueue)(device, queue_family, 0, &queue);
  }

  // Returns a host-coherent memory type among those allowed. Vulkan guarantees that there is one.
  [[nodiscard]] uint32_t coherent_type(uint32_t allowed) const {
    VkPhysicalDeviceMemoryProperties memory{};
    VK(GetPhysicalDeviceMemoryProperties)(physical_device, &memory);
    uint32_t type = 0;
    while ((allowed >> type & 1U) == 0 ||
           (memory.memoryTypes[type].propertyFlags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT) == 0) {
      ++type;
    }
    return type;
  }

  VkCommandPool pool_ = VK_NULL_HANDLE;
  std::vector<MappedBuffer> buffers_;
};
