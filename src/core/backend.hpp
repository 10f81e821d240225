// A back end implements devices, their ranked kernels, and the executables that kernels prepare.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/append.hpp"
#include "core/error.hpp"
#include "core/merge.hpp"
#include "core/problem.hpp"

namespace anyattn::core {

// This is the caller's way to end a long run early. A device whose runs return without waiting has no use for it.
using StopRequest = std::function<bool()>;

// These are the caller's threads, which a run on the CPU may borrow. anyattn_launch describes the function.
struct Team {
  void (*run)(void* context, void (*work)(void* argument), void* argument) = nullptr;
  void* context = nullptr;
};

struct Launch {
  void* stream = nullptr;
  Buffer workspace;  // It is aligned to kVectorBytes, and may hold anything.
  int thread_index = 0;
  int thread_count = 0;  // With 0, the device's own threads do the work.
  StopRequest stop = nullptr;
  Team team{};
};

// An Executable is a kernel prepared for one problem. No run affects another, so threads may share it.
class Executable {
 public:
  virtual ~Executable() = default;

  // Does the work that only many runs repay. It is called before the first run.
  virtual void expect_many_runs() {}

  // A run neither allocates device memory nor waits for a GPU. A refusal comes before any output is written.
  virtual void run(const Buffers& buffers, const Launch& launch) const = 0;

  int block_q = 0;
  int block_kv = 0;
  uint64_t workspace_bytes = 0;
};

// A kernel declares here what it can do. It is never asked about a problem outside this.
struct Support {
  EnumSet<Pass> passes;
  Formats formats;
  Features features;
};

class Kernel {
 public:
  virtual ~Kernel() = default;

  [[nodiscard]] virtual const char* name() const = 0;
  [[nodiscard]] virtual Support support() const = 0;

  // Says why a problem within support() is still beyond this kernel ("has no block_q of 48; it has 64 and 128"). The
  // answer is empty if it is not.
  [[nodiscard]] virtual std::string objection(const Problem& problem) const = 0;

  // Says whether a later kernel of the device takes the problem too, and is expected to be faster.
  [[nodiscard]] virtual bool defers(const Problem& /*problem*/) const { return false; }
  // Says the same as defers(), but is asked before objection(), which in a shader kernel compiles and runs a self-test.
  [[nodiscard]] virtual bool is_outdone(const Problem& /*problem*/) const { return false; }

  // Says whether it objects because it has given wrong answers on this device. Being left with no other is then a
  // failure.
  [[nodiscard]] virtual bool is_faulty() const { return false; }

  // This is cheap enough to call before every run. The problem outlives the result.
  [[nodiscard]] virtual std::unique_ptr<Executable> prepare(const Problem& problem) const = 0;
};

class Device {
 public:
  virtual ~Device() = default;

  virtual void* allocate(uint64_t bytes) = 0;
  virtual void free(void* handle) noexcept = 0;
  virtual void upload(Buffer to, const void* host, uint64_t bytes) = 0;
  virtual void download(Buffer from, void* host, uint64_t bytes) = 0;
  virtual void synchronize(void* stream) = 0;

  // Lends `work` memory for what it queues on `stream`, without waiting for the device.
  virtual void with_scratch(uint64_t bytes, void* stream, const std::function<void(Buffer)>& work) = 0;

  // Gives the seconds that the device spends on what `work` queues on the stream that it is given.
  virtual double time(void* stream, const std::function<void(void* stream)>& work) = 0;

  virtual void merge(const Merge& merge, void* stream) = 0;

  // This neither allocates device memory nor waits for a GPU.
  virtual void append(const Append& append, void* stream) = 0;

  std::string name;
  std::string description;
  bool takes_every_dtype = true;                 // Otherwise it is never the best device.
  std::vector<std::unique_ptr<Kernel>> kernels;  // The preferred one comes first.
  bool is_host = false;      // The caller's threads can do its work, and alignment does not matter to it.
  bool is_software = false;  // The CPU emulates this GPU, so it is never the best device.
};

// A back end lists its devices, or throws an Error that says why there are none.
using Devices = std::vector<std::shared_ptr<Device>>;

// Says which pass, format or features of the problem lie outside `support`. The answer is empty if none does.
std::string unsupported_part(const Support& support, const Problem& problem);

// Gives the device's first kernel that covers the problem, or the one named by `forced`. A refusal gives each one's
// reason.
const Kernel& choose_kernel(const Device& device, const Problem& problem, const char* forced);

}  // namespace anyattn::core
