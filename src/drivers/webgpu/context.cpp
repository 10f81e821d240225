#include "drivers/webgpu/context.hpp"

#include <string>
#include <utility>

#include "core/error.hpp"

namespace anyattn::drivers::webgpu {
namespace {

constexpr size_t kProbeBytes = 8;

// wgpu-native calls back before the call that ends an operation returns, so these live on the stack.
template <class Code>
struct Report {
  Code code;
  std::string message;
};

Report<WGPUErrorType> pop_error(const Api& api, WGPUDevice device) {
  Report<WGPUErrorType> report{WGPUErrorType_NoError, ""};
  const auto note = [](WGPUPopErrorScopeStatus, WGPUErrorType type, WGPUStringView message, void* to, void*) {
    *static_cast<Report<WGPUErrorType>*>(to) = {type, text_of(message)};
  };
  api.wgpuDevicePopErrorScope(device,
                              {.mode = WGPUCallbackMode_AllowSpontaneous, .callback = note, .userdata1 = &report});
  return report;
}

void start_mapping(const Api& api, WGPUBuffer buffer, size_t bytes, Report<WGPUMapAsyncStatus>& report) {
  const auto note = [](WGPUMapAsyncStatus status, WGPUStringView message, void* to, void*) {
    *static_cast<Report<WGPUMapAsyncStatus>*>(to) = {status, text_of(message)};
  };
  api.wgpuBufferMapAsync(buffer, WGPUMapMode_Read, 0, bytes,
                         {.mode = WGPUCallbackMode_AllowSpontaneous, .callback = note, .userdata1 = &report});
}

}  // namespace

WGPULimits limits_of(const Api& api, WGPUDevice device) {
  WGPULimits limits{};
  api.wgpuDeviceGetLimits(device, &limits);
  return limits;
}

// The last release waits for the device.
Owned<WGPUDevice> own_device(const Api& api, WGPUDevice device) {
  return {device, [release = api.wgpuDeviceRelease](WGPUDevice dying) {
            try {
              new_abort_guard()([&] { release(dying); });
            } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): Without a thread, it leaks.
            }
          }};
}

Context::Context(const Api& functions, Owned<WGPUDevice> device)
    : api(functions),
      device_(std::move(device)),
      queue_(own(api.wgpuDeviceGetQueue(device_.get()), api.wgpuQueueRelease)),
      probe_(create_buffer(kProbeBytes, WGPUBufferUsage_MapRead)) {}

void Context::lose(const std::string& cause) const {
  if (loss_.empty()) loss_ = "the WebGPU device is lost" + cause;
  throw core::Error(ANYATTN_DEVICE_ERROR, loss_);
}

void Context::guarded(const std::function<void()>& calls) const {
  if (!loss_.empty() || !guard_(calls)) lose(": wgpu-native has printed the cause");
}

void Context::checked(const char* doing, const std::function<void()>& calls) const {
  std::exception_ptr thrown;
  Report<WGPUErrorType> exhaustion{WGPUErrorType_NoError, ""};
  Report<WGPUErrorType> invalidity = exhaustion;
  guarded([&] {
    api.wgpuDevicePushErrorScope(device(), WGPUErrorFilter_Validation);
    api.wgpuDevicePushErrorScope(device(), WGPUErrorFilter_OutOfMemory);
    try {
      calls();
    } catch (...) {
      thrown = std::current_exception();
    }
    exhaustion = pop_error(api, device());
    invalidity = pop_error(api, device());
  });
  if (thrown) std::rethrow_exception(thrown);
  // wgpu-native reports a failed allocation as a validation error.
  if (exhaustion.code != WGPUErrorType_NoError || invalidity.message.find("Not enough memory") != std::string::npos) {
    throw core::Error(ANYATTN_OUT_OF_MEMORY, fmt::format("WebGPU ran out of memory while {}", doing));
  }
  if (invalidity.code != WGPUErrorType_NoError) {
    throw core::Error(ANYATTN_DEVICE_ERROR, fmt::format("WebGPU failed while {}: {}", doing, invalidity.message));
  }
}

Owned<WGPUBuffer> Context::create_buffer(uint64_t bytes, WGPUBufferUsage usage) const {
  return create(api.wgpuDeviceCreateBuffer, api.wgpuBufferRelease, {.usage = usage, .size = bytes},
                fmt::format("allocating {} bytes", bytes).c_str());
}

void Context::write(WGPUBuffer buffer, uint64_t offset, std::span<const std::byte> bytes) const {
  checked("writing to a buffer",
          [&] { api.wgpuQueueWriteBuffer(queue(), buffer, offset, bytes.data(), bytes.size()); });
}

// Error scopes do not report a loss, and the callback that does may be the caller's. But a lost device refuses at once
// to map a buffer.
void Context::require_alive() const {
  bool is_lost = false;
  try {
    checked("probing the device", [&] {
      Report<WGPUMapAsyncStatus> report{WGPUMapAsyncStatus_Unknown, ""};
      start_mapping(api, probe_.get(), kProbeBytes, report);
      is_lost = report.code == WGPUMapAsyncStatus_Error;
      if (!is_lost) api.wgpuBufferUnmap(probe_.get());
    });
  } catch (const core::Error&) {
    is_lost = true;
  }
  if (is_lost) lose("");
}

// The report is on the guard's stack, which outlasts an abort, since the buffer's release may still call back.
void Context::read(WGPUBuffer buffer, size_t bytes, const std::function<void(const std::byte*)>& use) const {
  guarded([&] {
    Report<WGPUMapAsyncStatus> report{WGPUMapAsyncStatus_Unknown, ""};
    checked("reading a buffer", [&] { start_mapping(api, buffer, bytes, report); });
    while (report.code == WGPUMapAsyncStatus_Unknown) api.wgpuDevicePoll(device(), 1, nullptr);
    if (report.code != WGPUMapAsyncStatus_Success) {
      throw core::Error(ANYATTN_DEVICE_ERROR, fmt::format("WebGPU failed while reading a buffer: {}", report.message));
    }
    use(static_cast<const std::byte*>(api.wgpuBufferGetConstMappedRange(buffer, 0, bytes)));
    api.wgpuBufferUnmap(buffer);
  });
}

}  // namespace anyattn::drivers::webgpu
