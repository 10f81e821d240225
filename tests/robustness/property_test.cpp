// Makes random calls on every device. Each must be right, or refused with its memory untouched. ANYATTN_ROUNDS=n makes
// n times as many.
#include <gtest/gtest.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "testkit/conformance.hpp"
#include "testkit/harness/buffer_layout.hpp"
#include "tests/api/support.hpp"
#include "tests/robustness/broken_call.hpp"
#include "tests/robustness/random_case.hpp"
#include "tests/sample.hpp"

namespace anyattn::tests {
namespace {

using testkit::Case;

// A software device takes seconds to compile the pipelines of each new problem, so it gets only those that are the
// likeliest to lead a kernel astray: bad page numbers and bad varlen offsets.
std::vector<Case> cases_for(const Device& device) {
  const char* rounds = std::getenv("ANYATTN_ROUNDS");
  const double factor = rounds == nullptr ? 1 : std::stod(rounds);
  const auto count = static_cast<size_t>(std::max(1.0, factor * (is_software(device) ? 2 : 300)));
  std::vector<Case> cases;
  for (uint64_t seed = 0; cases.size() < count; ++seed) {
    Case spec = random_case(seed);
    const char* const culprit = cases.size() % 2 == 0 ? "page_table" : "cu_seqlens_q";
    if (!is_software(device) || bad_operand(inputs_of(spec)) == culprit) cases.push_back(std::move(spec));
  }
  return cases;
}

TEST(RandomCalls, ThatAreValidAreRightAndKeepWithinTheirTensors) {
  for (const Device& device : Device::all()) {
    const std::vector<Case> cases = cases_for(device);
    const Tally tally = conformance_of(device, cases);
    for (const std::string& fault : tally.faults) ADD_FAILURE() << fault;
    EXPECT_GE(tally.passed, std::ssize(cases)) << device.name();
  }
}

// This memory holds bytes that any run would change.
class MarkedMemory {
 public:
  MarkedMemory(const Device& device, size_t bytes) : marks_(bytes, 0x3c), buffer_(device, bytes) {
    buffer_.upload(marks_.data(), bytes);
  }

  [[nodiscard]] void* data() const { return buffer_.data(); }

  [[nodiscard]] bool is_untouched() const {
    std::vector<uint8_t> now(marks_.size());
    buffer_.download(now.data(), now.size());
    return now == marks_;
  }

 private:
  std::vector<uint8_t> marks_;
  Buffer buffer_;
};

bool has_word(std::string text, const std::string& word) {
  std::ranges::replace_if(text, [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '_'; }, ' ');
  return (" " + text + " ").find(" " + word + " ") != std::string::npos;
}

void expect_refusal(anyattn_status status, const std::string& culprit) {
  const std::string message = anyattn_last_error();
  const bool lacks_a_kernel = (culprit == "block_q" || culprit == "block_kv") && status == ANYATTN_UNSUPPORTED;
  ASSERT_TRUE(status == ANYATTN_INVALID_ARGUMENT || lacks_a_kernel) << "a bad " << culprit << " gave " << status;
  EXPECT_TRUE(has_word(message, culprit)) << culprit << " is not in: " << message;
}

void expect_refusals(const Device& device, const Case& spec) {
  SCOPED_TRACE(device.name() + " " + spec.name + " " + describe(spec));
  testkit::Random random(spec.data_seed());
  const Pass pass = spec.has_backward() && random.chance(0.5) ? Pass::backward : Pass::forward;
  const testkit::BufferLayout layout(spec);
  const MarkedMemory memory(device, layout.bytes());
  const Operands operands = layout.operands(memory.data());
  const Plan plan(device, pass, spec.options, operands);
  const Workspace workspace(device, plan);
  const CArguments valid{static_cast<int32_t>(pass), spec.options.c(), operands.c(), workspace.launch().c()};
  for (int attempt = 0; attempt < 12; ++attempt) {
    CArguments call = valid;
    const bool in_an_operand = random.chance(0.7);
    const std::string culprit = in_an_operand ? break_an_operand(call, random) : break_a_setting(call, random);
    expect_refusal(anyattn_run(device.c(), call.pass, &call.options, &call.operands, &call.launch), culprit);
    if (in_an_operand) expect_refusal(anyattn_plan_run(plan.c(), &call.operands, &call.launch), culprit);
  }
  device.synchronize();
  EXPECT_TRUE(memory.is_untouched());
}

TEST(RandomCalls, ThatBreakARuleAreRefusedByNameAndTouchNothing) {
  for (const Device& device : Device::all()) {
    for (const Case& spec : cases_for(device)) expect_refusals(device, spec);
  }
}

}  // namespace
}  // namespace anyattn::tests
