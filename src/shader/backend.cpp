#include "shader/backend.hpp"

#include <algorithm>
#include <cstdlib>
#include <future>
#include <map>
#include <set>
#include <string_view>
#include <utility>

#include "core/error.hpp"
#include "core/rounding.hpp"
#include "drivers/fork.hpp"
#include "rules/formats.h"
#include "shader/copies.hpp"
#include "shader/families/family.hpp"
#include "shader/families/mixed.hpp"

namespace anyattn::shader {
namespace {

class ShaderExecutable final : public core::Executable {
 public:
  ShaderExecutable(Queue& queue, Schedule schedule) : queue_(queue), schedule_(std::move(schedule)) {
    queue.compile(schedule_);
    block_q = schedule_.block_q;
    block_kv = schedule_.block_kv;
    workspace_bytes = schedule_.workspace_bytes;
  }

  void run(const core::Buffers& buffers, const core::Launch& launch) const override {
    std::array<core::Buffer, kWorkspaceBuffer + 1> all;
    std::ranges::copy(buffers.values, all.begin());
    all[kWorkspaceBuffer] = launch.workspace;
    queue_.run(schedule_, all, launch.stream);
  }

 private:
  Queue& queue_;
  Schedule schedule_;
};

// A ShaderKernel is one family on one device, with what the self-tests have shown of it there.
class ShaderKernel final : public core::Kernel {
 public:
  // `test` gives what went wrong, or nothing. If it throws, there is no verdict, and it is run again the next time.
  // `decode` is the kernel that takes the short sequences of this one's mixed batches, and may be null.
  ShaderKernel(Queue& queue, const Family& family, const ShaderKernel* decode,
               std::function<std::string(const Variant&)> test)
      : queue_(queue), family_(family), decode_(decode), test_(std::move(test)) {}

  [[nodiscard]] const char* name() const override { return family_.name; }
  [[nodiscard]] core::Support support() const override { return family_.support; }

  [[nodiscard]] std::string objection(const core::Problem& problem) const override {
    std::string reason = family_.objection(problem, queue_.capabilities());
    if (!reason.empty()) return reason;
    // The problem's own pipelines compile while the test compiles and runs its own.
    const Variant variant = variant_of(problem);
    std::vector<std::future<void>> compiling;
    if (awaits_test(variant) && problem[core::Operand::q].element_count() > 0) {
      compiling = queue_.start_compiling(family_.plan(problem, queue_.capabilities(), may_mix(problem)));
    }
    std::string found = fault(variant);
    if (found.empty()) std::ranges::for_each(compiling, &std::future<void>::get);
    return found;
  }

  // `other` comes later in the device's list.
  void yield_to(const ShaderKernel& other) { rival_ = &other; }

  [[nodiscard]] bool is_outdone(const core::Problem& problem) const override {
    const drivers::Capabilities& device = queue_.capabilities();
    return rival_ != nullptr && problem.block_q == 0 && problem.block_kv == 0 &&
           core::unsupported_part(rival_->support(), problem).empty() && family_.objection(problem, device).empty() &&
           rival_->family_.objection(problem, device).empty() && rival_->family_.beats_decode(problem, device) &&
           rival_->objection(problem).empty();
  }

  [[nodiscard]] bool is_faulty() const override {
    drivers::require_unforked();
    const std::scoped_lock lock(mutex_);
    return !fault_.empty();
  }

  // Tests a variant that is new. After one fault the family is not trusted with any, and this gives that fault.
  [[nodiscard]] std::string fault(const Variant& variant) const {
    drivers::require_unforked();
    std::unique_lock lock(mutex_);
    if (!fault_.empty() || passed_.contains(variant)) return fault_;
    std::mutex& of_variant = testing_[variant];
    lock.unlock();  // A test compiles pipelines, which can take seconds.
    const std::scoped_lock testing(of_variant);
    const std::string found = awaits_test(variant) ? test_(variant) : "";
    lock.lock();
    if (found.empty()) passed_.insert(variant);
    if (fault_.empty()) fault_ = found;
    return fault_;
  }

  [[nodiscard]] std::unique_ptr<core::Executable> prepare(const core::Problem& problem) const override {
    const bool mixes = may_mix(problem) && decode_->fault(decode_->variant_of(problem)).empty();
    return std::make_unique<ShaderExecutable>(queue_, family_.plan(problem, queue_.capabilities(), mixes));
  }

 private:
  // The test then runs the same programs as the problem, and for a plain call the same pipelines.
  [[nodiscard]] Variant variant_of(const core::Problem& problem) const {
    const int unit = is_quantised(problem) ? rules::kBlockElements : 16;
    const int height = family_.tile_height == nullptr ? 0 : family_.tile_height(problem, queue_.capabilities());
    return {problem.pass,
            problem.compute_type,
            round_up(problem.head_dim, unit),
            round_up(problem.value_dim, unit),
            is_quantised(problem),
            height};
  }

  [[nodiscard]] bool may_mix(const core::Problem& problem) const {
    return decode_ != nullptr && may_be_mixed_batch(problem);
  }

  [[nodiscard]] bool awaits_test(const Variant& variant) const {
    drivers::require_unforked();
    const std::scoped_lock lock(mutex_);
    return fault_.empty() && !passed_.contains(variant);
  }

  Queue& queue_;
  const Family& family_;
  const ShaderKernel* decode_;
  const ShaderKernel* rival_ = nullptr;
  std::function<std::string(const Variant&)> test_;
  mutable std::mutex mutex_;
  mutable std::map<Variant, std::mutex> testing_;  // Threads that need the same test wait for one run of it.
  mutable std::set<Variant> passed_;
  mutable std::string fault_;
};

class ShaderDevice final : public core::Device {
 public:
  // `self_test` may be null.
  ShaderDevice(const std::string& device_name, std::shared_ptr<Queue> queue, SelfTest self_test)
      : owner_(std::move(queue)), queue_(*owner_) {
    name = device_name;
    is_software = queue_.capabilities().kind == drivers::Kind::software;
    description = queue_.adapter().description + (is_software ? ", software" : "");
    ShaderKernel* decode = nullptr;
    for (const Family* family : kFamilies) {
      if (!family->runs_on(queue_.capabilities())) continue;
      auto kernel = std::make_unique<ShaderKernel>(queue_, *family, decode, [=, this](const Variant& variant) {
        return self_test == nullptr || is_software ? "" : self_test(untested_twin(), family->name, variant);
      });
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
  [[nodiscard]] std::shared_ptr<core::Device> untested_twin() const {
    drivers::Adapter another = queue_.adapter();
    another.open = another.open_another;
    const auto queue = another.open ? Queue::make(name, another, Submission::saved_up) : owner_;
    return std::make_shared<ShaderDevice>(name, queue, nullptr);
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
  return std::make_shared<ShaderDevice>(name, Queue::make(name, std::move(adapter), submission), self_test);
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
