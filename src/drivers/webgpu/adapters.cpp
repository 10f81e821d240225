// This file lists the adapters of our own copy of wgpu-native, and makes one of an engine's device.
#include <dlfcn.h>

#include <charconv>
#include <string>

#include "core/error.hpp"
#include "drivers/usable.hpp"
#include "drivers/webgpu/context.hpp"
#include "drivers/webgpu/limits.hpp"

namespace anyattn::drivers {
namespace webgpu {
namespace {

#ifdef __APPLE__
constexpr const char* kSuffix = ".dylib";
#else
constexpr const char* kSuffix = ".so";
#endif

// A packager may delete our copy in favour of the system's.
Finder load_wgpu() {
  try {
    return load_library({fmt::format("libanyattn_wgpu{}", kSuffix)}, "wgpu-native");
  } catch (const core::Error& ours) {
    return load_library({fmt::format("libwgpu_native{}", kSuffix)}, fmt::format("{}; the system's also", ours.what()));
  }
}

// The instance is never released, since devices outlive the program's static objects.
WGPUInstance create_instance(const Api& api) {
  // OpenGL is left out for its missing limits. Any flag turns off the default checks of indirect calls; we make none.
  const WGPUInstanceExtras extras{.chain = {.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras)},
                                  .backends = WGPUInstanceBackend_Primary,
                                  .flags = WGPUInstanceFlag_DiscardHalLabels};
  const WGPUInstanceDescriptor descriptor{.nextInChain = &extras.chain};
  return api.wgpuCreateInstance(&descriptor);
}

// The default callbacks end the process. Context finds errors and a loss by itself.
Owned<WGPUDevice> request_device(const Api& api, WGPUAdapter adapter, const WGPULimits& limits) {
  const WGPUFeatureName clock = WGPUFeatureName_TimestampQuery;
  const WGPUDeviceDescriptor descriptor{
      .requiredFeatureCount = api.wgpuAdapterHasFeature(adapter, clock),
      .requiredFeatures = &clock,
      .requiredLimits = &limits,
      .deviceLostCallbackInfo = {.mode = WGPUCallbackMode_AllowSpontaneous,
                                 .callback = [](const WGPUDevice*, WGPUDeviceLostReason, WGPUStringView, void*,
                                                void*) {}},
      .uncapturedErrorCallbackInfo = {
          .callback = [](const WGPUDevice*, WGPUErrorType, WGPUStringView, void*, void*) {}}};
  WGPUDevice device = nullptr;
  std::string reason;
  const auto note = [](WGPURequestDeviceStatus, WGPUDevice made, WGPUStringView message, void* to, void* reason_to) {
    *static_cast<WGPUDevice*>(to) = made;
    *static_cast<std::string*>(reason_to) = text_of(message);
  };
  api.wgpuAdapterRequestDevice(adapter, &descriptor,
                               {.mode = WGPUCallbackMode_AllowSpontaneous,
                                .callback = note,
                                .userdata1 = static_cast<void*>(&device),
                                .userdata2 = &reason});
  if (device == nullptr) throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, "WebGPU did not start the device: " + reason);
  return own_device(api, device);
}

// Mesa's drivers describe themselves as "Mesa 26.0.1 (LLVM ...)". Any other driver counts as the newest.
uint32_t mesa_version(std::string_view driver) {
  constexpr std::string_view kPrefix = "Mesa ";
  if (!driver.starts_with(kPrefix)) return UINT32_MAX;
  uint32_t major = 0;
  std::from_chars(driver.data() + kPrefix.size(), driver.data() + driver.size(), major);
  return major;
}

Kind kind_of(WGPUAdapterType type) {
  if (type == WGPUAdapterType_CPU) return Kind::software;
  return type == WGPUAdapterType_DiscreteGPU ? Kind::discrete : Kind::integrated;
}

const char* name_of(WGPUBackendType backend) {
  if (backend == WGPUBackendType_Vulkan) return "Vulkan";
  return backend == WGPUBackendType_Metal ? "Metal" : "Direct3D";
}

// Describes the adapter, or throws an error that says what it lacks.
Adapter examined(const Api& api, const Owned<WGPUAdapter>& handle) {
  WGPUAdapterInfo info{.adapterType = WGPUAdapterType_Unknown};
  api.wgpuAdapterGetInfo(handle.get(), &info);
  const std::string name = text_of(info.device);
  const std::string driver = text_of(info.description);
  api.wgpuAdapterInfoFreeMembers(info);
  refuse_old_lavapipe(name, info.vendorID, mesa_version(driver));

  WGPULimits limits{};
  api.wgpuAdapterGetLimits(handle.get(), &limits);
  return {.description = fmt::format("{}{}, wgpu-native on {}", name, driver.empty() ? "" : ", driver " + driver,
                                     name_of(info.backendType)),
          .capabilities = capabilities_of(limits, kind_of(info.adapterType), name),
          .open = [api, handle, limits] { return open(api, request_device(api, handle.get(), limits)); }};
}

}  // namespace
}  // namespace webgpu

// A device does not say what kind it is, so it gets the shorter submissions of an integrated one.
Adapter webgpu_adapter_for(const anyattn_webgpu_engine& engine) {
  using namespace webgpu;
  const Api api([&](const char* name) {
    return engine.find_function == nullptr ? dlsym(RTLD_DEFAULT, name) : engine.find_function(name);
  });
  api.wgpuDeviceAddRef(engine.device);
  const auto device = own_device(api, engine.device);
  return {.description = "an engine's own WebGPU device",
          .capabilities = capabilities_of(limits_of(api, device.get()), Kind::integrated, "the engine's device"),
          .open = [api, device] { return open(api, device); }};
}

std::vector<Adapter> webgpu_adapters() {
  using namespace webgpu;
  const Api api(load_wgpu());
  static WGPUInstance instance = create_instance(api);
  std::vector<WGPUAdapter> handles(api.wgpuInstanceEnumerateAdapters(instance, nullptr, nullptr));
  api.wgpuInstanceEnumerateAdapters(instance, nullptr, handles.data());
  const auto examine = [&](WGPUAdapter handle) { return examined(api, own(handle, api.wgpuAdapterRelease)); };
  return usable(handles, examine, "wgpu-native found no Vulkan or Metal device");
}

}  // namespace anyattn::drivers
