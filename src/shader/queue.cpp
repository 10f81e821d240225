#include "shader/queue.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "core/error.hpp"
#include "core/handles.hpp"
#include "core/rounding.hpp"
#include "drivers/fork.hpp"

namespace anyattn::shader {
namespace {

// Work is saved up to the first of these fractions of a full submission. A dispatch counts for at least the second.
constexpr double kSavedFraction = 1.0 / 32;
constexpr double kDispatchFraction = kSavedFraction / 32;

// A driver's compiler can need a deep stack, which other systems do not give a new thread. Emscripten has no threads.
#if defined(__GLIBC__) || defined(_WIN32)
constexpr bool kThreadsMayCompile = true;
#else
constexpr bool kThreadsMayCompile = false;
#endif

// This much work takes a small fraction of a second on a slow device of each kind. An integrated GPU of more than 16
// compute units, such as Apple's Max and Ultra, takes more in proportion.
double work_per_submission(const drivers::Capabilities& device) {
  if (device.kind == drivers::Kind::discrete) return 0x1p39;
  return 0x1p35 * std::max(device.compute_units / 16.0, 1.0);
}

// All devices share the numbers, which wrap around where pointers have 32 bits.
void* new_handle(uint64_t bytes) {
  static std::atomic<uintptr_t> next = 0;
  const uintptr_t number = core::kFirstHandle | next.fetch_add(core::distance_to_next_handle(bytes));
  return reinterpret_cast<void*>(number);  // NOLINT(performance-no-int-to-ptr): Nothing reads it.
}

}  // namespace

Queue::Queue(std::string device_name, drivers::Adapter adapter, Submission submission)
    : device_name_(std::move(device_name)),
      adapter_(std::move(adapter)),
      limits_{capabilities().binding_bytes, work_per_submission(capabilities())},
      work_worth_submitting_(submission == Submission::saved_up ? kSavedFraction * limits_.work_per_submission : 0) {}

std::shared_ptr<Queue> Queue::make(std::string device_name, drivers::Adapter adapter, Submission submission) {
  return {new Queue(std::move(device_name), std::move(adapter), submission), [](const Queue* queue) {
            if (!drivers::is_forked_child) delete queue;
          }};
}

// In a forked child the lock may belong to a thread that is no more.
std::unique_lock<std::recursive_mutex> Queue::locked() {
  drivers::require_unforked();
  return std::unique_lock(mutex_);
}

drivers::Driver& Queue::driver() {
  const auto lock = locked();
  if (!driver_) {
    driver_ = adapter_.open();
    drivers::keep_exit_handlers_from_forked_children();
  }
  return *driver_;
}

void* Queue::allocate(uint64_t bytes) {
  if (bytes > kMaxAllocationBytes) {
    throw core::Error(ANYATTN_OUT_OF_MEMORY, fmt::format("{} cannot allocate {} bytes", device_name_, bytes));
  }
  const auto lock = locked();
  const uint64_t rounded = round_up(bytes, drivers::kBindingAlignment);
  try {
    return adopt({driver().allocate(rounded), 0, bytes});
  } catch (const core::Error& error) {
    if (error.status() != ANYATTN_OUT_OF_MEMORY) throw;
  }
  wait();  // Unfinished work may hold buffers that have been freed.
  return adopt({driver().allocate(rounded), 0, bytes});
}

void* Queue::adopt(drivers::Binding whole) {
  const auto lock = locked();
  void* handle = new_handle(whole.bytes);
  while (allocations_.contains(handle)) handle = new_handle(whole.bytes);
  allocations_.emplace(handle, std::move(whole));
  return handle;
}

void Queue::free(void* handle) noexcept {
  if (drivers::is_forked_child) return;
  const std::scoped_lock lock(mutex_);
  allocations_.erase(handle);
}

drivers::Binding Queue::resolved(const ByteRange& range) const {
  const auto found = allocations_.find(range.handle);
  if (found == allocations_.end()) core::refuse("{} is not in a buffer of {}", range.name, device_name_);
  const drivers::Binding& allocation = found->second;
  if (range.begin < 0 || range.end < range.begin || std::cmp_greater(range.end, allocation.bytes)) {
    core::refuse("{} reaches outside its buffer of {} bytes", range.name, allocation.bytes);
  }
  return {allocation.memory, static_cast<uint64_t>(range.begin), static_cast<uint64_t>(range.end - range.begin)};
}

drivers::Binding Queue::resolved(core::Buffer buffer, uint64_t bytes) const {
  return resolved({"the copy", buffer.handle, static_cast<int64_t>(buffer.byte_offset),
                   static_cast<int64_t>(buffer.byte_offset + bytes)});
}

void Queue::upload(core::Buffer to, const void* host, uint64_t bytes) {
  const auto lock = locked();
  submit();
  driver().upload(resolved(to, bytes), static_cast<const std::byte*>(host));
}

void Queue::download(core::Buffer from, void* host, uint64_t bytes) {
  const auto lock = locked();
  submit();
  driver().download(resolved(from, bytes), static_cast<std::byte*>(host));
}

std::set<drivers::Pipeline> Queue::new_pipelines(const Schedule& schedule) const {
  std::set<drivers::Pipeline> pipelines;
  for (const Job& job : schedule.jobs) {
    if (!compiled_.contains(job.pipeline)) pipelines.insert(job.pipeline);
  }
  return pipelines;
}

std::vector<std::future<void>> Queue::start_compiling(const Schedule& schedule) {
  std::vector<std::future<void>> threads;
  if constexpr (kThreadsMayCompile) {
    const auto lock = locked();
    for (const drivers::Pipeline& pipeline : new_pipelines(schedule)) {
      if (!driver().compiles_concurrently() || compiles_in_turn()) break;
      // If the system refuses a thread, this policy leaves the work to whoever waits for it.
      threads.push_back(std::async(std::launch::async | std::launch::deferred,
                                   [&compiler = driver(), pipeline] { compiler.compile(pipeline); }));
    }
  }
  return threads;
}

void Queue::compile(const Schedule& schedule) {
  if (schedule.jobs.empty()) return;
  std::unique_lock lock = locked();
  std::set<drivers::Pipeline> pipelines = new_pipelines(schedule);
  if (pipelines.empty()) return;
  drivers::Driver& compiler = driver();
  // Compiling can take seconds, in which other threads have work to run.
  if (compiler.compiles_concurrently()) lock.unlock();
  if (pipelines.size() > 1) {
    for (std::future<void>& thread : start_compiling(schedule)) thread.get();
  }
  for (const drivers::Pipeline& pipeline : pipelines) {
    std::unique_lock turn(turn_to_compile_, std::defer_lock);
    if (compiles_in_turn()) turn.lock();
    compiler.compile(pipeline);
  }
  if (!lock) lock.lock();
  compiled_.merge(pipelines);
}

drivers::Command Queue::command_of(const Dispatch& dispatch) const {
  drivers::Command command{.pipeline = dispatch.pipeline,
                           .uniforms = std::as_bytes(std::span(&dispatch.params, 1)),
                           .groups = dispatch.groups,
                           .may_overlap = dispatch.may_overlap};
  for (size_t binding = 0; binding < drivers::kStorageBindings; ++binding) {
    if (dispatch.ranges[binding].handle == nullptr) continue;
    drivers::Binding& bound = command.bindings[binding] = resolved(dispatch.ranges[binding]);
    bound.bytes = round_up(bound.bytes, core::kVectorBytes);
  }
  return command;
}

void Queue::run(const Schedule& schedule, std::span<const core::Buffer> buffers, void* stream) {
  const std::vector<Dispatch> dispatches = dispatches_of(schedule, buffers, limits_);
  const auto lock = locked();
  if (stream != nullptr && !streams_.contains(stream)) core::refuse("stream is not one of {}'s", device_name_);
  std::vector<drivers::Command> commands;
  commands.reserve(dispatches.size());
  for (const Dispatch& dispatch : dispatches) commands.push_back(command_of(dispatch));

  if (stream != nullptr) {
    for (const drivers::Command& command : commands) streams_.at(stream)->record(command);
    return;
  }
  for (size_t index = 0; index < dispatches.size(); ++index) {
    if (unsubmitted_work_ + dispatches[index].work > limits_.work_per_submission) submit();
    driver().record(commands[index]);
    unsubmitted_work_ += std::max(dispatches[index].work, kDispatchFraction * limits_.work_per_submission);
  }
  // Timed runs go together, so that the device does not wait for the host between them.
  if (!is_timing_ && unsubmitted_work_ > work_worth_submitting_) submit();
}

void* Queue::open_stream(std::unique_ptr<drivers::Stream> stream) {
  const auto lock = locked();
  void* handle = stream.get();
  streams_.emplace(handle, std::move(stream));
  return handle;
}

void Queue::close_stream(void* handle) noexcept {
  if (drivers::is_forked_child) return;
  const std::scoped_lock lock(mutex_);
  streams_.erase(handle);
}

void Queue::submit() {
  if (unsubmitted_work_ == 0) return;
  unsubmitted_work_ = 0;
  driver().submit();
}

void Queue::wait() {
  const auto lock = locked();
  unsubmitted_work_ = 0;
  if (driver_) driver_->wait();
}

// One buffer serves every call, since the queue runs them in order.
void Queue::with_scratch(uint64_t bytes, const std::function<void(core::Buffer)>& work) {
  const auto lock = locked();
  if (bytes > (scratch_ == nullptr ? 0 : allocations_.at(scratch_).bytes)) {
    free(std::exchange(scratch_, nullptr));
    scratch_ = allocate(bytes);
  }
  work({scratch_});
}

double Queue::time(const std::function<void()>& work) {
  const auto lock = locked();
  submit();
  is_timing_ = true;
  try {
    const double seconds = driver().time(work);
    is_timing_ = false;
    unsubmitted_work_ = 0;
    return seconds;
  } catch (...) {
    is_timing_ = false;
    throw;
  }
}

}  // namespace anyattn::shader
