// Declares what the tests of the public interface share.
#pragma once

#include <anyattn/anyattn.hpp>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "testkit/case.hpp"

namespace anyattn::tests {

// Returns the message of the Error that `call` throws with `status`, or else a note of what it did.
std::string refusal(const std::function<void()>& call, anyattn_status status = ANYATTN_INVALID_ARGUMENT);

// Returns whether the device is a GPU that the CPU emulates.
inline bool is_software(const Device& device) { return device.description().ends_with(", software"); }

// Holds the operands of both passes of a case on a device, row-major, with the reference for judging the results. Of a
// case's options it handles those that need no operand; a test adds others to `operands` and `inputs`.
class Problem {
 public:
  Problem(Device where, const testkit::Case& spec);

  // Copies the values to the device.
  [[nodiscard]] Tensor tensor(const testkit::Array<float>& values) const;
  [[nodiscard]] Plan plan(Pass pass) const { return {device, pass, inputs.options, operands}; }
  void run(Pass pass) const { Attention(device, inputs.options).run(pass, operands); }

  // Makes the outputs NaN.
  void clear(Pass pass) const;
  // Returns the bytes of all the pass's outputs.
  [[nodiscard]] std::vector<std::byte> bytes(Pass pass) const;
  // Describes how the outputs miss the reference, or returns an empty string.
  [[nodiscard]] std::string faults(Pass pass) const;

  Device device;
  testkit::Inputs inputs;
  Tensor q, k, v, d_out;
  testkit::Results<Tensor> results;
  Operands operands;

 private:
  [[nodiscard]] std::vector<Tensor> outputs(Pass pass) const;
};

// Holds the memory for the runs of a plan.
struct Workspace {
  Workspace(const Device& device, const Plan& plan) : buffer(device, plan.workspace_bytes()) {}

  [[nodiscard]] Launch launch(void* stream = nullptr) const {
    return {.stream = stream, .workspace = buffer.data(), .workspace_bytes = buffer.size()};
  }

  Buffer buffer;
};

}  // namespace anyattn::tests
