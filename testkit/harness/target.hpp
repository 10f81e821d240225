// A target is a device under test, with the buffer in which its cases run.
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

// This call to the library is made `runs` times, and must give the same bits each time.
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

  // It must be called within attempt(). Returns the outputs of outcome.pass, and records damage to the inputs and
  // around the workspace.
  Images execute(const Call& call, Outcome& outcome);

  // Returns whether the device has a buffer for the call. It too must be called within attempt().
  bool can_hold(const Call& call);

 private:
  void reserve(const Call& call);
  void fill(uint64_t offset, uint64_t bytes, uint16_t pattern) const;
  [[nodiscard]] bool is_marked(uint64_t offset, uint64_t bytes) const;
  [[nodiscard]] Images run_once(const Call& call, Pass pass, const Launch& launch) const;
  [[nodiscard]] bool responds() const;

  Device device_;
  Buffer buffer_;  // It is kept between calls, because allocation is slow on a GPU.
  std::mutex mutex_;
  std::atomic<bool> lost_ = false;
};

}  // namespace anyattn::testkit
