// A run allocates nothing, so a plan's workspace is all the memory that it needs beyond its operands.
#include <gtest/gtest.h>

#include "testkit/harness/buffer_layout.hpp"
#include "tests/api/support.hpp"

namespace anyattn::tests {
namespace {

using testkit::Case;

uint64_t workspace_bytes(const Device& device, Pass pass, Case spec) {
  // Otherwise CUDA would prepare the launches, and some of these problems are too large to launch.
  spec.options.expected_runs = 1;
  return Plan(device, pass, spec.options, testkit::BufferLayout(spec).operands(nullptr)).workspace_bytes();
}

TEST(Memory, ALongF32HeadNeedsUnder100MB) {
  for (const Device& device : Device::all()) {
    for (const int threads : {1, 2, 16, 50, 128, 256, 4096, INT32_MAX}) {
      const Case spec{.name = "", .sizes = {1, 1, 65536}, .options = {.threads = threads}};
      EXPECT_LT(workspace_bytes(device, Pass::forward, spec) + workspace_bytes(device, Pass::backward, spec),
                100'000'000U)
          << device.name() << " with " << threads << " threads";
    }
  }
}

// Documents and prefixes are each one range for a row. Backward on a GPU sums dq in a workspace of q's size with or
// without a mask, so with many heads only what the mask adds is counted.
TEST(Memory, ARangeForEachOf128kTokensNeedsUnder64MB) {
  constexpr int kTokens = 131072;
  constexpr uint64_t kRangeBytes = sizeof(int32_t) * 2 * kTokens;
  for (const Device& device : Device::all()) {
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      for (const testkit::Sizes& sizes : {testkit::Sizes{1, 1, kTokens}, {1, 32, kTokens, kTokens, 128, 8}}) {
        Case spec{.name = "", .sizes = sizes, .dtype = DType::bf16};
        const uint64_t unmasked = sizes.heads == 1 ? 0 : workspace_bytes(device, pass, spec);
        spec.ranges = testkit::KeyRanges{.axes = testkit::kRows, .count = 1};
        EXPECT_LT(kRangeBytes + workspace_bytes(device, pass, spec), unmasked + 64'000'000)
            << device.name() << " " << describe(spec);
      }
    }
  }
}

TEST(Memory, ACacheIsNeverCopied) {
  for (const Device& device : Device::all()) {
    for (const auto& [queries, dim] : {std::pair{1, 100}, {1, 59}, {40, 100}}) {
      const auto with_pages = [&, rows = queries, columns = dim](int64_t count) {
        const View q(nullptr, DType::f16, {1, 2, rows, columns});
        const View pool(nullptr, DType::f16, {count, 2, 16, columns});
        const Operands operands{
            .q = q, .k = pool, .v = pool, .out = q, .page_table = View(nullptr, DType::i32, {1, 4})};
        return Plan(device, Pass::forward, {}, operands).workspace_bytes();
      };
      EXPECT_EQ(with_pages(4000), with_pages(40)) << device.name() << ", " << queries << " queries, head dim " << dim;
    }
  }
}

TEST(Memory, AQuantisedCacheIsNeverDecodedWhole) {
  for (const Device& device : Device::all()) {
    for (const testkit::Encoding& format : testkit::kQuantised) {
      const auto with_pages = [&](int64_t rows, int64_t count) {
        const View q(nullptr, DType::f16, {1, 2, rows, 96});
        const View pool(nullptr, format.dtype, {count, 2, 16, format.bytes_of(96)});
        const Operands operands{
            .q = q, .k = pool, .v = pool, .out = q, .page_table = View(nullptr, DType::i32, {1, 4})};
        return Plan(device, Pass::forward, {.k_format = format.format, .v_format = format.format}, operands)
            .workspace_bytes();
      };
      for (const int64_t rows : {1, 40})
        EXPECT_EQ(with_pages(rows, 4000), with_pages(rows, 40)) << device.name() << " " << format.name();
    }
  }
}

TEST(Memory, ManyTinySequencesNeedAboutAsMuchAsTheirOperands) {
  const Case spec{.name = "", .sizes = {3'000'000, 1, 2, 2, 8}, .dtype = DType::bf16};
  for (const Device& device : Device::all()) {
    EXPECT_LT(workspace_bytes(device, Pass::forward, spec) + workspace_bytes(device, Pass::backward, spec),
              testkit::BufferLayout(spec).bytes())
        << device.name();
  }
}

TEST(Memory, AHugeCallWithoutRowsNeedsNoneAndEnds) {
  const View empty(nullptr, DType::f32, {1 << 29, 1 << 20, 0, 16});
  const Operands operands{.q = empty, .k = empty, .v = empty, .out = empty};
  for (const Device& device : Device::all()) {
    const Plan plan(device, Pass::forward, {}, operands);
    EXPECT_EQ(plan.workspace_bytes(), 0U) << device.name();
    plan.run(operands, {});
  }
}

// Returns one case for each option, and for each way to broadcast a mask or a bias.
std::vector<Case> cases_with_options() {
  std::vector<Case> cases = testkit::all_cases();
  std::erase_if(cases, [](const Case& spec) {
    return !spec.name.starts_with("option/") && !spec.name.starts_with("broadcast/") && !spec.name.starts_with("mix/");
  });
  return cases;
}

TEST(Memory, GrowsLinearlyWithEveryOption) {
  for (const Device& device : Device::all()) {
    // Shader back ends copy what outgrows a binding, so theirs grows in steps. The planner's own tests cover them.
    if (device.name() != "cpu" && !device.name().starts_with("cuda")) continue;
    for (Case spec : cases_with_options()) {
      for (const Pass pass : {Pass::forward, Pass::backward}) {
        if (pass == Pass::backward && !spec.has_backward()) continue;
        // At these lengths even one byte for each tile of scores would show. Every page size in the cases divides them.
        spec.sizes.q_len = spec.sizes.kv_len = 5 << 18;
        const uint64_t shorter = workspace_bytes(device, pass, spec);
        spec.sizes.q_len = spec.sizes.kv_len = 5 << 22;
        EXPECT_LE(workspace_bytes(device, pass, spec), 17 * shorter) << device.name() << " " << describe(spec);
      }
    }
  }
}

}  // namespace
}  // namespace anyattn::tests
