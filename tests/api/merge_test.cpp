#include <gtest/gtest.h>

#include "tests/api/support.hpp"

namespace anyattn::tests {
namespace {

TEST(Merge, OfAttentionOverSlicesOfTheKeysIsAttentionOverAll) {
  for (const Device& device : Device::all()) {
    const Problem problem(device, {.name = "", .sizes = {2, 2, 100}, .options = {.causal = true}});
    std::vector<Output> outputs;
    std::vector<Part> parts;
    // One slice is empty, and the early rows see nothing of the last.
    for (const auto& [first, end] : {std::pair{0, 30}, {30, 30}, {30, 100}}) {
      const Attention attention(device, {.causal = true, .q_offset = -first});
      outputs.push_back(attention.forward(problem.q, problem.k.sliced(2, first, end), problem.v.sliced(2, first, end)));
      parts.push_back({outputs.back().out, outputs.back().lse});
    }
    merge(device, parts, {problem.results.out, problem.results.lse});
    EXPECT_EQ(problem.faults(Pass::forward), "");
  }
}

TEST(Merge, RefusesPartsThatDoNotMatch) {
  const Problem whole(Device::open("cpu"), {.name = "", .sizes = {1, 2, 3, 3, 4}});
  const Problem other(whole.device, {.name = "", .sizes = {1, 2, 3, 3, 4}});
  const View& out = whole.operands.out;
  const View& lse = whole.operands.lse;
  const Part good{other.q, other.operands.lse};
  const std::vector<std::byte> before = whole.bytes(Pass::forward);
  const auto refused = [&](const std::vector<Part>& parts, const Part& result) {
    return refusal([&] { merge(whole.device, parts, result); });
  };
  EXPECT_EQ(refused({}, {out, lse}), "outs and lses are empty, but merge needs at least one part");
  EXPECT_EQ(refused({good, {good.out, {}}}, {out, lse}), "lses[1] is missing");
  EXPECT_EQ(refused({{{}, good.lse}}, {out, lse}), "outs[0] is missing");
  EXPECT_EQ(refused({good}, {{}, lse}), "out is missing");
  EXPECT_EQ(refused({good, {good.out.sliced(2, 0, 2), good.lse}}, {out, lse}),
            "outs[1] has shape (1, 2, 2, 4), but must be (1, 2, 3, 4) to match outs[0]");
  EXPECT_EQ(refused({good}, {out, lse.transposed(1, 2)}),
            "lse has shape (1, 3, 2), but must be (1, 2, 3) to match outs[0]");
  EXPECT_EQ(refused({good, {View(other.k.data(), DType::f16, out.shape()), good.lse}}, {out, lse}),
            "outs[1] is f16, but must be f32");
  EXPECT_EQ(refused({good, {out, good.lse}}, {out, lse}),
            "out and outs[1] are the same memory, but an output needs its own");
  EXPECT_EQ(refused({{good.out, lse}}, {out, lse}), "lse and lses[0] are the same memory, but an output needs its own");
  EXPECT_TRUE(whole.bytes(Pass::forward) == before);
}

}  // namespace
}  // namespace anyattn::tests
