// Puts some rows of a batch-invariant case into another call.
#pragma once

#include "testkit/case.hpp"
#include "testkit/conformance.hpp"
#include "testkit/harness/buffer_layout.hpp"
#include "testkit/harness/target.hpp"

namespace anyattn::testkit {

class Rearranged {
 public:
  // The case has no lengths of queries, offsets or dropout, and is not a varlen batch. Its rows list only keys in
  // their band.
  Rearranged(const Case& original, const Inputs& inputs, const Arrangement& arrangement);
  Rearranged(const Rearranged&) = delete;
  Rearranged& operator=(const Rearranged&) = delete;
  ~Rearranged() = default;

  [[nodiscard]] Plan plan(const Device& device, const std::string& kernel) const;

  // It must be called within Target::attempt(). Returns the outputs of outcome.kernel, or of the library's choice if
  // that is empty.
  Images run(Target& target, const Settings& settings, Outcome& outcome) const;

  // Records the rows of `outputs` whose bits are not those that the original call gave them.
  void compare(const Images& outputs, const BufferLayout& original, const Images& original_outputs,
               Outcome& outcome) const;

 private:
  [[nodiscard]] Options options_for(const std::string& kernel) const;

  const Arrangement& arrangement_;
  Case spec_;
  BufferLayout layout_;
  std::vector<Sequence> sequences_;
  Images images_;
};

}  // namespace anyattn::testkit
