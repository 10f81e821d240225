// The conformance cases check the values of a run. These test what else it promises.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <cmath>
#include <cstdlib>
#include <new>
#include <vector>

#include "core/plan.hpp"
#include "cpu/backend.hpp"
#include "rules/tile_mask.h"
#include "tests/cpu/dense_operands.hpp"

namespace {

std::atomic<int> allocations = 0;

}  // namespace

// NOLINTBEGIN(misc-new-delete-overloads, readability-inconsistent-declaration-parameter-name)
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes);
}
void* operator new(size_t bytes) { return operator new(bytes, std::nothrow); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
// NOLINTEND(misc-new-delete-overloads, readability-inconsistent-declaration-parameter-name)

namespace anyattn::cpu {
namespace {

using core::Operand;

// Runs both passes over one causal head, which is long enough for threads to divide its keys.
class Step {
 public:
  explicit Step(int threads, bool has_documents = false) {
    set_num_threads(threads);
    anyattn_options options{};
    options.causal = 1;
    options.block_q = 32;
    options.block_kv = 64;
    using enum Operand;
    for (const Operand operand : {q, k, v, out, lse, d_out, dq, dk, dv}) add(operand, operand == lse ? 1 : kDim);
    if (has_documents) add_documents();
    forward_.emplace(devices().front(), core::Pass::forward, options, operands_);
    backward_.emplace(devices().front(), core::Pass::backward, options, operands_);
    workspace_.resize(std::max(forward_->executable().workspace_bytes, backward_->executable().workspace_bytes));
  }

  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  ~Step() { set_num_threads(0); }

  // With `shares` it runs that many fixed shares, the last first.
  void run(int shares = 0) {
    anyattn_launch launch{};
    launch.thread_count = shares;
    launch.workspace = workspace_.data();
    launch.workspace_bytes = workspace_.size();
    for (const core::Plan* const plan : {&*forward_, &*backward_}) {
      // Each byte reads as the flags of a hidden tile.
      std::ranges::fill(workspace_, std::byte{rules::kSomeMasked});
      for (launch.thread_index = std::max(shares - 1, 0); launch.thread_index >= 0; --launch.thread_index)
        plan->run(operands_, launch);
    }
  }

  [[nodiscard]] auto values() const { return values_.values; }

 private:
  static constexpr int64_t kLength = 500;
  static constexpr int64_t kDim = 24;

  void add(Operand operand, int64_t columns) {
    std::vector<float>& values = values_[operand];
    values.resize(kLength * columns);
    for (size_t index = 0; index < values.size(); ++index) values[index] = 4 * std::sin(index * index + int(operand));
    operands_.*core::traits_of(operand).field = {
        values.data(), 0, ANYATTN_F32, operand == Operand::lse ? 3 : 4, {1, 1, kLength, columns}, {0, 0, columns, 1}};
  }

  // Each row sees its document and the first keys, so hidden blocks lie between those that add to its dq.
  void add_documents() {
    constexpr int kDocument = 150;
    constexpr int64_t kDistances = 201;
    for (int row = 0; row < kLength; ++row) ranges_.insert(ranges_.end(), {0, 5, row - row % kDocument, row + 1});
    operands_.key_ranges = {ranges_.data(), 0, ANYATTN_I32, 2, {kLength, 4}, {4, 1}};
    for (const Operand operand : {Operand::relative_bias, Operand::d_relative_bias}) {
      add(operand, 1);
      operands_.*core::traits_of(operand).field = {values_[operand].data(), 0, ANYATTN_F32, 2, {1, kDistances}, {0, 2}};
    }
  }

  core::PerOperand<std::vector<float>> values_;
  std::vector<int32_t> ranges_;
  anyattn_operands operands_{};
  std::optional<core::Plan> forward_;
  std::optional<core::Plan> backward_;
  std::vector<std::byte> workspace_;
};

auto results_with(int threads, bool has_documents = false, int shares = 0) {
  Step step(threads, has_documents);
  step.run(shares);
  return step.values();
}

TEST(Run, GivesTheSameBitsWithAnyNumberOfThreads) {
  const auto alone = results_with(1);
  for (const int threads : {2, 3, 8, 8, 8}) EXPECT_TRUE(results_with(threads) == alone) << threads;
}

TEST(Run, GivesTheSameBitsWithKeyRangesAndARelativeBiasOnAnyThreadsOrShares) {
  const auto alone = results_with(1, true);
  for (const int threads : {2, 3, 8, 8, 8}) EXPECT_TRUE(results_with(threads, true) == alone) << threads;
  for (const int shares : {1, 3}) EXPECT_TRUE(results_with(shares, true, shares) == alone) << shares;
}

// Sums of all the columns for each sequence would take 16 GB.
TEST(Run, SumsTheRelativeBiasGradientInALinearWorkspace) {
  constexpr int64_t kSequences = 10'000;
  constexpr int64_t kDistances = 200'001;
  using enum Operand;
  DenseOperands given;
  for (const Operand operand : {q, k, v, out, d_out, dq, dk, dv}) given.fill(operand, {kSequences, 1, 4, 1}, 0);
  given.fill(lse, {kSequences, 1, 4}, 0);
  for (const Operand operand : {relative_bias, d_relative_bias}) given.fill(operand, {1, kDistances}, 0);
  anyattn_options options{};
  options.threads = 1;
  const core::Plan plan(devices().front(), core::Pass::backward, options, given.operands());
  EXPECT_LT(plan.executable().workspace_bytes, 4U << 20U);
}

TEST(Run, WorksAfterThePoolShrinksOrGrows) {
  const auto expected = results_with(1);
  for (const int threads : {1, 16}) {
    Step step(4);
    set_num_threads(threads);
    step.run();
    EXPECT_TRUE(step.values() == expected) << threads;
  }
}

TEST(Run, AllocatesNothing) {
  const int at_start = allocations;
  Step step(4, true);
  const int planned = allocations;
  step.run();
  EXPECT_EQ(allocations, planned);
  EXPECT_GT(planned, at_start);
}

TEST(Run, NeitherFollowsNorChangesTheCallersFloatingPointModes) {
  const auto expected = results_with(2);
  Step step(2);
  std::fesetround(FE_UPWARD);
  std::feclearexcept(FE_ALL_EXCEPT);
  step.run();
  const int raised = std::fetestexcept(FE_ALL_EXCEPT);
  const volatile float smallest_normal = 0x1p-126F;
  const volatile float rounded_subnormal = smallest_normal * 0x1p-30F;
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(raised, 0);
  EXPECT_EQ(rounded_subnormal, 0x1p-149F);
  EXPECT_TRUE(step.values() == expected);
}

// This is one head of dim 1. It can be very long in little memory, because all rows of an input are the same memory.
class LongCall {
 public:
  LongCall(core::Pass pass, int64_t queries, int64_t keys) {
    using enum Operand;
    const bool is_forward = pass == core::Pass::forward;
    for (const Operand operand : {q, d_out}) add(operand, queries, false);
    for (const Operand operand : {k, v}) add(operand, keys, false);
    add(out, queries, is_forward);
    if (!is_forward) {
      add(lse, queries, false);
      add(dq, queries, true);
      for (const Operand operand : {dk, dv}) add(operand, keys, true);
    }
    plan_.emplace(devices().front(), pass, anyattn_options{}, operands_);
  }

  [[nodiscard]] anyattn_status run(const anyattn_launch& launch) const {
    try {
      plan_->run_with_scratch(operands_, launch);
      return ANYATTN_OK;
    } catch (const core::Error& error) {
      return error.status();
    }
  }

 private:
  void add(Operand operand, int64_t rows, bool is_written) {
    values_[operand].resize(is_written ? rows : 1);
    operands_.*core::traits_of(operand).field = {
        values_[operand].data(),      0, ANYATTN_F32, operand == Operand::lse ? 3 : 4, {1, 1, rows, 1},
        {0, 0, is_written ? 1 : 0, 1}};
  }

  core::PerOperand<std::vector<float>> values_;
  anyattn_operands operands_{};
  std::optional<core::Plan> plan_;
};

// Its own arithmetic and its own run must be as anywhere else, and must not disturb the run that asks.
int32_t stop_at_the_second_question(void* questions) {
  const volatile float smallest_normal = 0x1p-126F;
  EXPECT_EQ(smallest_normal * 0.5F, 0x1p-127F);
  EXPECT_EQ(LongCall(core::Pass::forward, 100, 100).run({}), ANYATTN_OK);
  return ++*static_cast<int*>(questions) == 2 ? 1 : 0;
}

TEST(Run, StopsWithinATaskOnThePoolAndOnTheCallersThreads) {
  const auto expected = results_with(1);
  set_num_threads(3);
  for (const core::Pass pass : {core::Pass::forward, core::Pass::backward}) {
    const LongCall call = pass == core::Pass::forward ? LongCall(pass, 128, 1 << 29) : LongCall(pass, 1 << 20, 1 << 20);
    for (const int thread_count : {0, 1}) {
      int questions = 0;
      anyattn_launch launch{};
      launch.thread_count = thread_count;
      launch.should_stop = stop_at_the_second_question;
      launch.stop_context = &questions;
      EXPECT_EQ(call.run(launch), ANYATTN_INTERRUPTED);
      EXPECT_EQ(questions, 2);
    }
  }
  EXPECT_TRUE(results_with(3) == expected);
}

// Runs backward with every gradient filled with ones, and expects all of them to become zeros.
void expect_zero_gradients(const core::Axes& q_extent, int64_t keys, const std::vector<int64_t>& bias_shape) {
  using enum Operand;
  const auto [batch, heads, queries, dim] = q_extent;
  for (const int thread_count : {0, 2}) {
    DenseOperands given;
    for (const Operand operand : {q, out, d_out, dq}) given.fill(operand, {batch, heads, queries, dim}, 1);
    for (const Operand operand : {k, v, dk, dv}) given.fill(operand, {batch, heads == 0 ? 0 : 1, keys, dim}, 1);
    for (const Operand operand : {sinks, dsinks}) given.fill(operand, {heads}, 1);
    for (const Operand operand : {bias, dbias}) given.fill(operand, bias_shape, 1);
    for (const Operand operand : {relative_bias, d_relative_bias}) given.fill(operand, {heads, 1}, 1);
    given.fill(lse, {batch, heads, queries}, 1);
    const core::Plan plan(devices().front(), core::Pass::backward, {}, given.operands());
    anyattn_launch launch{};
    launch.thread_count = thread_count;
    for (; launch.thread_index < std::max(thread_count, 1); ++launch.thread_index) {
      plan.run_with_scratch(given.operands(), launch);
    }
    for (const Operand operand : {dk, dv, dsinks, dbias, d_relative_bias}) {
      const std::vector<float> values = given.floats(operand);
      EXPECT_EQ(std::ranges::count(values, 0.0F), std::ssize(values)) << core::traits_of(operand).name;
    }
  }
}

// Walking the batch and the heads of these calls would take hours.
TEST(Run, GivesZeroGradientsAtOnceWithoutQueries) {
  constexpr int64_t kHuge = 1 << 29;
  constexpr int64_t kMany = 1 << 16;
  expect_zero_gradients({kHuge, 1 << 20, 0, 16}, 0, {1});
  expect_zero_gradients({kHuge, kMany, 0, 16}, 0, {kHuge, kMany, 0, 1});
  expect_zero_gradients({kMany, kMany, 0, 1}, 2, {kMany, 1, 2});
  expect_zero_gradients({kHuge, 0, 1000, 16}, 1000, {1000, 1});
  expect_zero_gradients({0, kMany, kHuge, 16}, 0, {kMany, kHuge, 0});
}

}  // namespace
}  // namespace anyattn::cpu
