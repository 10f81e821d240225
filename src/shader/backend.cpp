#include "shader/backend.hpp"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "core/error.hpp"
#include "shader/copies.hpp"
#include "shader/kernel.hpp"

namespace anyattn::shader {
namespace {

class ShaderDevice final : public core::Device {
 public:
  // `self_test` may be null. The kernels are planned for `device`, which may claim less than the queue's has.
  ShaderDevice(const std::string& device_name, std::shared_ptr<Queue> queue, const drivers::Capabilities& device,
               SelfTest self_test)
      : owner_(std::move(queue)), queue_(*owner_) {
    name = device_name;
    is_software = device.kind == drivers::Kind::software;
    description = queue_.adapter().description + (is_software ? ", software" : "");
    ShaderKernel* decode = nullptr;
    for (const Family* family : kFamilies) {
      if (!family->runs_on(device)) continue;
      const auto test = [=, this](const drivers::Capabilities& as, const Variant& variant) {
        return self_test == nullptr || is_software ? "" : self_test(untested_twin(as), family->name, variant);
      };
      auto kernel = std::make_unique<ShaderKernel>(queue_, *family, device, decode, test);
      // A driver that orders a matrix's elements otherwise can still run the programs that assume no layout.
      if (family == &kSubgroupMatrixFamily && device.has_nvidia_layout) {
        drivers::Capabilities unknown = device;
        unknown.has_nvidia_layout = false;
        kernel->fall_back_on(std::make_unique<ShaderKernel>(queue_, *family, unknown, decode, test));
      }
      if (family == &kDecodeFamily) decode = kernel.get();
      if (decode != nullptr && family->beats_decode != nullptr) decode->yield_to(*kernel);
      kernels.push_back(std::move(kernel));
    }
  }

  Queue& queue() { return queue_; }

  void* allocate(uint64_t bytes) override { return queue_.allocate(bytes); }
  void free(void* handle) noexcept override { queue_.free(handle); }
  void upload(core::Buffer to, const void* host, uint64_t bytes) override { queue_.upload(to, host, bytes); }
  void download(core::Buffer from, void* host, uint64_t bytes) override { queue_.download(from, host, bytes); }

  void synchronize(void* stream) override {
    require_own_stream(stream, "wait for");
    queue_.wait();
  }

  // An engine may run its stream at any time, so what is recorded there cannot share the device's scratch memory.
  void with_scratch(uint64_t bytes, void* stream, const std::function<void(core::Buffer)>& work) override {
    if (stream == nullptr || bytes == 0) {
      queue_.with_scratch(bytes, work);
      return;
    }
    const std::shared_ptr<void> scratch(queue_.allocate(bytes), [this](void* handle) { queue_.free(handle); });
    work({scratch.get()});
  }

  double time(void* stream, const std::function<void(void*)>& work) override {
    require_own_stream(stream, "time");
    return queue_.time([&] { work(nullptr); });
  }

  void merge(const core::Merge& merge, void* stream) override { run(plan_merge(merge), stream); }
  void append(const core::Append& append, void* stream) override { run(plan_append(append), stream); }

 private:
  // Returns a device on which to run the self-test. It uses this one's queue and compiled pipelines where it may.
  [[nodiscard]] std::shared_ptr<core::Device> untested_twin(const drivers::Capabilities& device) const {
    drivers::Adapter another = queue_.adapter();
    another.open = another.open_another;
    const auto queue = another.open ? Queue::make(name, another, Submission::saved_up) : owner_;
    return std::make_shared<ShaderDevice>(name, queue, device, nullptr);
  }

  void require_own_stream(const void* stream, const char* verb) const {
    if (stream != nullptr) core::refuse("stream is given, but {} can {} only what it submits itself", name, verb);
  }

  void run(BoundSchedule bound, void* stream) {
    queue_.compile(bound.schedule);
    with_scratch(bound.schedule.workspace_bytes, stream, [&](core::Buffer scratch) {
      bound.buffers.front() = scratch;
      queue_.run(bound.schedule, bound.buffers, stream);
    });
  }

  std::shared_ptr<Queue> owner_;
  Queue& queue_;
};

// ANYATTN_MINIMUM_LIMITS=1 makes a device seem the least that the back ends support.
void apply_forced_limits(drivers::Adapter& adapter) {
  const char* setting = std::getenv("ANYATTN_MINIMUM_LIMITS");  // NOLINT(concurrency-mt-unsafe): Nothing here sets it.
  if (setting == nullptr || std::string_view(setting) != "1") return;
  adapter.capabilities = {.kind = adapter.capabilities.kind, .language = adapter.capabilities.language};
  adapter.description += ", minimum limits";
}

}  // namespace

std::shared_ptr<core::Device> device(const std::string& name, drivers::Adapter adapter, SelfTest self_test,
                                     Submission submission) {
  apply_forced_limits(adapter);
  const auto queue = Queue::make(name, std::move(adapter), submission);
  return std::make_shared<ShaderDevice>(name, queue, queue->capabilities(), self_test);
}

core::Devices devices(const std::string& backend, std::vector<drivers::Adapter> adapters, SelfTest self_test) {
  std::ranges::stable_sort(adapters, {}, [](const drivers::Adapter& adapter) { return adapter.capabilities.kind; });
  core::Devices all;
  for (const drivers::Adapter& adapter : adapters) {
    all.push_back(device(fmt::format("{}:{}", backend, all.size()), adapter, self_test, Submission::saved_up));
  }
  return all;
}

std::shared_ptr<core::Device> tested(std::shared_ptr<core::Device> device) {
  for (const auto& each : device->kernels) {
    for (const core::Pass pass : {core::Pass::forward, core::Pass::backward}) {
      const std::string fault = static_cast<const ShaderKernel&>(*each).fault({.pass = pass});
      if (fault.empty() || each != device->kernels.back()) continue;
      throw core::Error(ANYATTN_DEVICE_UNAVAILABLE, fmt::format("kernel {} {}", each->name(), fault));
    }
  }
  return device;
}

Queue& queue_of(core::Device& device, const std::string& backend) {
  if (!device.name.starts_with(backend)) core::refuse("device is {}, but must be a {} device", device.name, backend);
  return static_cast<ShaderDevice&>(device).queue();
}

}  // namespace anyattn::shader
