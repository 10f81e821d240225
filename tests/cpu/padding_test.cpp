// AMX writes whole tiles of C, also at its edges. A GEMM that does the same holds the passes to that on any processor.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/executable.hpp"
#include "cpu/targets.hpp"
#include "tests/cpu/dense_operands.hpp"

namespace anyattn::cpu {
namespace {

constexpr int kRows = 70;
constexpr int kKeys = 300;
constexpr int kListed = 150;
constexpr int kDim = 16;

void multiply_and_spoil_padding(const Gemm& gemm) {
  kBaselineRoutines.gemm.multiply(gemm);
  const int columns = round_up(gemm.shape.columns, Arena::kPadding);
  for (int row = 0; row < round_up(gemm.shape.rows, Arena::kPadding); ++row) {
    std::fill(gemm.c.row(row) + (row < gemm.shape.rows ? gemm.shape.columns : 0), gemm.c.row(row) + columns, NAN);
  }
}

DenseOperands operands_of(int heads, bool lists_keys) {
  DenseOperands call;
  const auto set_waves = [&](Operand operand, int head_count, int rows, float frequency) {
    std::vector<float> values(static_cast<size_t>(head_count) * rows * kDim);
    for (size_t index = 0; index < values.size(); ++index)
      values[index] = std::sin(frequency * static_cast<float>(index));
    call.set(operand, ANYATTN_F32, {1, head_count, rows, kDim}, values);
  };
  set_waves(Operand::q, heads, kRows, 0.7F);
  set_waves(Operand::k, 1, kKeys, 1.3F);
  set_waves(Operand::v, 1, kKeys, 2.9F);
  call.fill(Operand::out, {1, heads, kRows, kDim}, 0);
  if (lists_keys) {
    std::vector<int> indices;
    for (int row = 0; row < kRows; ++row) {
      for (int place = 0; place < kListed; ++place) indices.push_back((row + 7 * place) % kKeys);
    }
    call.set(Operand::key_indices, ANYATTN_I32, {1, 1, kRows, kListed}, indices);
  }
  return call;
}

// Gives out, and checks that the run left alone the memory after its workspace.
std::vector<float> forward(int heads, bool lists_keys, void (*multiply)(const Gemm&)) {
  constexpr std::byte kUntouched{0x5a};
  constexpr size_t kGuardBytes = 1U << 14U;
  const DenseOperands call = operands_of(heads, lists_keys);
  anyattn_options options{};
  options.causal = options.batch_invariant = 1;
  const core::Problem problem = core::Problem::validated(core::Pass::forward, options, call.operands());
  Routines routines = kBaselineRoutines;
  routines.gemm.forward_rows = routines.gemm.edge_rows = Arena::kPadding;
  routines.gemm.multiply = multiply;
  Config config = choose_config(problem, routines, 1);
  config.block_q = Arena::kPadding * 3;
  const auto prepared = prepare_forward(config);
  std::vector<std::byte> workspace(prepared->workspace_bytes + kGuardBytes, kUntouched);
  prepared->run(call.buffers(), {.workspace = {workspace.data()}});
  EXPECT_EQ(std::count(workspace.end() - kGuardBytes, workspace.end(), kUntouched), kGuardBytes);
  return call.floats(Operand::out);
}

TEST(Padding, HoldsAllThatAMicrokernelSpoilsInForward) {
  for (const bool lists_keys : {false, true}) {
    for (const int heads : {1, 2, 5, 40}) {
      SCOPED_TRACE(testing::Message() << heads << " heads" << (lists_keys ? " with key_indices" : ""));
      EXPECT_TRUE(forward(heads, lists_keys, multiply_and_spoil_padding) ==
                  forward(heads, lists_keys, kBaselineRoutines.gemm.multiply));
    }
  }
}

}  // namespace
}  // namespace anyattn::cpu
