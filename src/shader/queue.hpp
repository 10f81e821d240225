#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "shader/dispatch.hpp"

namespace anyattn::shader {

inline constexpr uint64_t kMaxAllocationBytes = uint64_t{1} << 48;

// A submission costs the host more than a small call costs the device. On a queue that no engine uses, nothing can see
// a result without waiting for it here, so small calls are saved up.
enum class Submission : uint8_t { at_once, saved_up };

// A Queue is a driver behind a lock, with the handles of its buffers. The driver starts when it is first needed.
class Queue {
 public:
  // In a forked child its calls throw, and it frees nothing.
  static std::shared_ptr<Queue> make(std::string device_name, drivers::Adapter adapter, Submission submission);

  void* allocate(uint64_t bytes);
  // Returns a handle for memory of the driver's. A binding may reach past its end, to the next multiple of 16 bytes.
  void* adopt(drivers::Binding whole);
  void free(void* handle) noexcept;
  void upload(core::Buffer to, const void* host, uint64_t bytes);
  void download(core::Buffer from, void* host, uint64_t bytes);

  void compile(const Schedule& schedule);
  // Gives each new pipeline a thread, which its future joins. It gives none where the driver or the system rules that
  // out.
  [[nodiscard]] std::vector<std::future<void>> start_compiling(const Schedule& schedule);
  // The schedule must have been compiled. A refusal comes before anything runs.
  void run(const Schedule& schedule, std::span<const core::Buffer> buffers, void* stream);
  // The handle names an engine's stream in a launch, until it is closed.
  void* open_stream(std::unique_ptr<drivers::Stream> stream);
  void close_stream(void* handle) noexcept;
  void wait();
  void with_scratch(uint64_t bytes, const std::function<void(core::Buffer)>& work);
  double time(const std::function<void()>& work);

  [[nodiscard]] const drivers::Adapter& adapter() const { return adapter_; }
  [[nodiscard]] const drivers::Capabilities& capabilities() const { return adapter_.capabilities; }
  drivers::Driver& driver();

 private:
  // lavapipe takes gigabytes to compile one matrix kernel, so several at once could exhaust the host's memory.
  [[nodiscard]] bool compiles_in_turn() const { return capabilities().kind == drivers::Kind::software; }
  Queue(std::string device_name, drivers::Adapter adapter, Submission submission);

  [[nodiscard]] std::unique_lock<std::recursive_mutex> locked();
  [[nodiscard]] std::set<drivers::Pipeline> new_pipelines(const Schedule& schedule) const;
  [[nodiscard]] drivers::Binding resolved(const ByteRange& range) const;
  [[nodiscard]] drivers::Binding resolved(core::Buffer buffer, uint64_t bytes) const;
  [[nodiscard]] drivers::Command command_of(const Dispatch& dispatch) const;
  void submit();

  std::string device_name_;
  drivers::Adapter adapter_;
  Limits limits_;
  double work_worth_submitting_;
  std::mutex turn_to_compile_;
  std::recursive_mutex mutex_;
  std::unique_ptr<drivers::Driver> driver_;
  std::set<drivers::Pipeline> compiled_;
  std::unordered_map<void*, drivers::Binding> allocations_;
  std::unordered_map<void*, std::unique_ptr<drivers::Stream>> streams_;
  void* scratch_ = nullptr;
  double unsubmitted_work_ = 0;
  bool is_timing_ = false;
};

}  // namespace anyattn::shader
