// A device under test.
#pragma once

#include <anyattn/device.hpp>
#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

#include "testkit/conformance.hpp"
#include "testkit/harness/buffer_layout.hpp"

namespace anyattn::testkit {

// One call to the library, to be made `runs` times with the same bits as its result.
struct Call {
  const BufferLayout& layout;
  std::vector<const Images*> inputs;
  uint64_t workspace_bytes;
  int runs;
  std::function<void(void* buffer, const Launch&)> launch;
};

class Target {
 public:
  explicit Target(Device device) : device_(std::move(device)) {}

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] bool is_lost() const { return lost_; }

  // Does `work` with the device to itself, so that an error belongs to the outcome that records it.
  // Once the device is lost, the outcome is a skip.
  void attempt(Outcome& outcome, const std::function<void()>& work);

  // Within attempt(). Gives the outputs of outcome.pass, and records damage to the inputs and around the workspace.
  Images execute(const Call& call, Outcome& outcome);

  // Whether the device has a buffer for the call. Also only within `attempt`.
  bool can_hold(const Call& call);

 private:
  void reserve(const Call& call);
  void fill(uint64_t offset, uint64_t bytes, uint16_t pattern) const;
  [[nodiscard]] bool is_marked(uint64_t offset, uint64_t bytes) const;
  [[nodiscard]] Images run_once(const Call& call, Pass pass, const Launch& launch) const;
  [[nodiscard]] bool responds() const;

  Device device_;
  Buffer buffer_;  // kept between calls, because allocation is slow on a GPU
  std::mutex mutex_;
  std::atomic<bool> lost_ = false;
};

}  // namespace anyattn::testkit
