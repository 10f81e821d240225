// Holds a case's input images and expected results, which are made once for all devices and kernels.
#pragma once

#include <deque>

#include "testkit/case.hpp"
#include "testkit/conformance.hpp"
#include "testkit/harness/buffer_layout.hpp"
#include "testkit/harness/rearranged.hpp"

namespace anyattn::testkit {

class CaseData {
 public:
  CaseData(const Case& spec, const BufferLayout& layout);

  [[nodiscard]] const Images& inputs() const { return images_; }
  [[nodiscard]] const std::deque<Rearranged>& rearranged() const { return rearranged_; }

  // Returns the name of the operand for which the CPU must refuse the case, or an empty string.
  [[nodiscard]] const std::string& bad_operand() const { return bad_operand_; }

  // Returns the reference's out and lse, so that backward can be judged although forward failed. They are zero outside
  // the sample.
  [[nodiscard]] Images stand_in_for_forward() const;

  // Expects these outputs of another device from now on. Both sides may err, so the allowance doubles.
  void expect(const Images& outputs);

  // `forward` is what backward was given.
  void judge(const Images& outputs, const Images& forward, Outcome& outcome) const;

 private:
  void prepare_attention();
  void prepare_merge();

  const Case& spec_;
  const BufferLayout& layout_;
  Inputs inputs_;
  std::string bad_operand_;
  Images images_;
  Reference expected_;
  Images expected_caches_;  // Only a case that checks append_kv has these.
  std::deque<Rearranged> rearranged_;
};

}  // namespace anyattn::testkit
