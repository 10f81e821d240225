// These tests check what the planner promises, for devices that this machine need not have.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "core/error.hpp"
#include "shader/programs.hpp"
#include "tests/shader/planned.hpp"

namespace anyattn::shader {
namespace {

int64_t items_in(const Index& box) { return int64_t{box.batch} * box.head * box.row * box.column; }

// Returns the first limit that a job's dispatches break, or nothing.
std::string fault_of(const Job& job, const std::vector<Dispatch>& dispatches, const drivers::Capabilities& device) {
  int64_t items = 0;
  for (const Dispatch& dispatch : dispatches) {
    if (dispatch.groups == 0 || dispatch.groups > drivers::kMaxGroups) return fmt::format("{} groups", dispatch.groups);
    if (dispatch.groups > 1 && dispatch.work > kWorkLimit) return fmt::format("{} operations", dispatch.work);
    for (const ByteRange& range : dispatch.ranges) {
      if (range.begin % drivers::kBindingAlignment != 0 || range.begin < 0 ||
          std::cmp_greater(range.end - range.begin, device.binding_bytes)) {
        return fmt::format("{} from {} to {}", range.name, range.begin, range.end);
      }
    }
    items += std::min(int64_t{dispatch.groups} * job.items_per_group,
                      items_in(dispatch.params.count) - dispatch.params.first_item);
  }
  const bool covers = items == job.grid.batch * job.grid.head * job.grid.row * job.grid.column;
  return covers ? "" : fmt::format("{} items", items);
}

TEST(Planner, KeepsEveryCaseWithinTheLimits) {
  for (const Case& spec : testkit::all_cases()) {
    for (const core::Pass pass : passes_of(spec)) {
      for (const drivers::Capabilities& device : {kLeastDevice, kLargeDevice, kMatrixDevice, kNvidiaDevice}) {
        // dk and dv bind a group's heads of the mask whole, so the least device refuses this one.
        if (spec.name.starts_with("large/mask-2g") && pass == core::Pass::backward && device.compute_units == 0)
          continue;
        const Planned planned(spec, pass, device);
        for (const Job& job : planned.schedule.jobs) {
          EXPECT_LE(job.pipeline.program->threads, device.max_threads);
          EXPECT_EQ(fault_of(job, planned.dispatches({{job}}), device), "")
              << spec.name << " " << job.pipeline.program->name;
        }
      }
    }
  }
}

TEST(Planner, CutsLongWorkIntoBoundedDispatches) {
  const Planned planned({.name = "", .sizes = {1, 32, 512, 131072, 128}, .dtype = DType::bf16}, core::Pass::forward,
                        kLargeDevice);
  const double operations = 4.0 * 32 * 512 * 131072 * 128;
  EXPECT_GE(planned.dispatches(planned.schedule).size(), operations / kWorkLimit);
}

TEST(Planner, RefusesByNameAHeadThatNoBindingHolds) {
  const Planned planned({.name = "", .sizes = {1, 1, 64, 1 << 20, 64}});
  try {
    (void)planned.dispatches(planned.schedule);
    ADD_FAILURE() << "it was not refused";
  } catch (const core::Error& error) {
    EXPECT_EQ(error.status(), ANYATTN_UNSUPPORTED);
    EXPECT_STREQ(
        error.what(),
        "the least part of k that a kernel can work on spans 268435456 bytes, but this device binds at most 134217728");
  }
}

TEST(Planner, CutsABiasByRowsInForward) {
  const Planned planned({.name = "", .sizes = {1, 1, 8192}, .bias = testkit::Bias{}});
  for (const Job& job : {planned.schedule.jobs.front(), planned.schedule.jobs.back()}) {
    const std::vector<Dispatch> dispatches = planned.dispatches({{job}});
    EXPECT_LT(dispatches.front().params.count.row, job.grid.row) << job.pipeline.program->name;
    EXPECT_EQ(fault_of(job, dispatches, kLeastDevice), "");
  }
}

TEST(Planner, CopiesNothingThatIsAligned) {
  const Planned plain({.name = "", .sizes = {2, 4, 100}, .options = {.layout = Layout::bshd}});
  EXPECT_EQ(plain.schedule.jobs.size(), 1U);
  EXPECT_EQ(plain.schedule.workspace_bytes, 0U);
}

TEST(Planner, FetchesVec8sByDtypeAndHeadDimAlone) {
  const auto uses_vec8 = [](DType dtype, int dim) {
    const Planned planned({.name = "", .sizes = {1, 1, 100, 100, dim}, .dtype = dtype});
    EXPECT_EQ(planned.schedule.jobs.size(), 1U) << "an operand was copied";
    return planned.schedule.jobs.front().pipeline.constants[kUsesVec8] != 0;
  };
  EXPECT_TRUE(uses_vec8(DType::f16, 96));
  EXPECT_TRUE(uses_vec8(DType::bf16, 128));
  EXPECT_FALSE(uses_vec8(DType::f16, 80));
  EXPECT_FALSE(uses_vec8(DType::f16, 36));
  EXPECT_FALSE(uses_vec8(DType::f32, 128));
}

// The workspace has a copy of the block mask, which is not linear itself.
uint64_t workspace_beside_blocks(const Case& spec, core::Pass pass) {
  const testkit::Index blocks = spec.block_mask ? spec.block_extents(*spec.block_mask) : testkit::Index{};
  return Planned(spec, pass).schedule.workspace_bytes - kWordBytes * blocks[0] * blocks[1] * blocks[2] * blocks[3];
}

TEST(Planner, NeedsLinearMemoryWithEveryOption) {
  for (Case spec : testkit::all_cases()) {
    if (!spec.name.starts_with("option/") && !spec.name.starts_with("broadcast/")) continue;
    for (const core::Pass pass : passes_of(spec)) {
      // At these lengths even one byte for each tile of scores would show.
      spec.sizes.q_len = spec.sizes.kv_len = 1 << 20;
      const uint64_t shorter = workspace_beside_blocks(spec, pass);
      spec.sizes.q_len = spec.sizes.kv_len = 1 << 24;
      EXPECT_LE(workspace_beside_blocks(spec, pass), 17 * shorter) << spec.name;
    }
  }
}

// Returns the bytes of the workspace for an odd cache of this capacity, less those of the page table.
uint64_t workspace_beside_pages(Case spec, int capacity, const drivers::Capabilities& device) {
  spec.sizes.kv_len = capacity;
  spec.options.max_seqlen_k = 300;  // Decode's splits follow this.
  const uint64_t pages = spec.paging ? sizeof(int32_t) * spec.sizes.batch * capacity / spec.paging->size : 0;
  return Planned(spec, core::Pass::forward, device).schedule.workspace_bytes - pages;
}

TEST(Planner, NeedsNoMoreMemoryForALargerCacheOfAnyShape) {
  std::vector<Case> caches = testkit::all_cases();
  std::erase_if(caches, [](const Case& spec) { return !spec.name.starts_with("odd-cache/"); });
  ASSERT_FALSE(caches.empty());
  caches.push_back({.name = "strides of 4 mod 8",
                    .sizes = {3, 2, 1, 300, 36},
                    .dtype = DType::f16,
                    .lengths = {.kv_lengths = {1, 2, 3}}});
  for (const Case& spec : caches) {
    for (const drivers::Capabilities& device : {kLargeDevice, kMatrixDevice}) {
      EXPECT_EQ(workspace_beside_pages(spec, 1 << 20, device), workspace_beside_pages(spec, 1 << 16, device))
          << spec.name;
    }
  }
}

TEST(Planner, ReadsOnlyUnalignedCachesByElement) {
  const auto is_unaligned = [](int q_len, int dim) {
    const Case spec{
        .name = "", .sizes = {1, 1, q_len, 999, dim}, .dtype = DType::f16, .lengths = {.kv_lengths = {500}}};
    return std::ranges::any_of(Planned(spec, core::Pass::forward, kMatrixDevice).schedule.jobs,
                               [](const Job& job) { return job.pipeline.constants[kUnalignedKv] != 0; });
  };
  EXPECT_TRUE(is_unaligned(1, 100));
  EXPECT_TRUE(is_unaligned(40, 100));
  EXPECT_FALSE(is_unaligned(1, 104));
  EXPECT_FALSE(is_unaligned(999, 100)) << "so many queries repay a copy";
}

TEST(Planner, NeedsLittleMemoryForManyTinySequences) {
  const Case spec{.name = "", .sizes = {3'000'000, 1, 2, 2, 8}, .dtype = DType::bf16};
  const uint64_t q_bytes = uint64_t{3'000'000} * 2 * 8 * 2;
  for (const core::Pass pass : passes_of(spec)) {
    for (const drivers::Capabilities& device : {kLeastDevice, kLargeDevice}) {
      EXPECT_LE(Planned(spec, pass, device).schedule.workspace_bytes, 4 * q_bytes);
    }
  }
}

TEST(Planner, ChecksPagesAndOffsetsWithNoDispatchBesideTheirCopy) {
  const Case cache{.name = "", .sizes = {2, 4, 1, 4096}, .lengths = {.kv_lengths = {9, 4000}}};
  EXPECT_EQ(Planned(testkit::paged(cache, {})).schedule.jobs.size(), 3U) << "pages, split-KV and combine";
  const Case batch = testkit::varlen({.name = "", .sizes = {0, 2}}, {100, 30}, {100, 30});
  EXPECT_EQ(Planned(batch).schedule.jobs.size(), 4U) << "offsets, the fills of lse and out, and forward";
}

TEST(Planner, LooksForCoarseRowsOnlyBesideABiasOrAlibi) {
  const auto looks = [](const Case& spec) {
    return std::ranges::any_of(Planned(spec, core::Pass::backward).schedule.jobs, [](const Job& job) {
      return job.pipeline.program == &programs::kRowFactors || job.pipeline.constants[kRenormalises] != 0;
    });
  };
  EXPECT_TRUE(looks({.name = "", .sizes = {1, 1, 100}, .bias = testkit::Bias{}}));
  EXPECT_TRUE(looks({.name = "", .sizes = {1, 1, 100}, .alibi = testkit::kHeads}));
  EXPECT_FALSE(looks({.name = "", .sizes = {1, 1, 100}, .options = {.softcap = 30}, .mask = testkit::Mask{}}));
}

int count_of(const Program& program, const Planned& planned) {
  return std::ranges::count(planned.schedule.jobs, &program, [](const Job& job) { return job.pipeline.program; });
}

int rounds_of(const Case& spec, const drivers::Capabilities& device = kLargeDevice) {
  return count_of(programs::kFiveProducts, Planned(spec, core::Pass::backward, device));
}

TEST(FiveProducts, ServeNarrowHeadsWhoseTilesMeetMostQueries) {
  const testkit::Sizes sizes{1, 20, 1500};
  EXPECT_GT(rounds_of({.name = "", .sizes = sizes}), 0);
  EXPECT_GT(rounds_of({.name = "", .sizes = sizes, .options = {.causal = true, .softcap = 30}}), 0);
  EXPECT_EQ(rounds_of({.name = "", .sizes = sizes, .options = {.window = {.left = 100}}}), 0);
  EXPECT_EQ(rounds_of({.name = "", .sizes = sizes, .options = {.block_q = programs::kDq.block_m}}), 0);
  EXPECT_EQ(rounds_of({.name = "", .sizes = {1, 20, 1500, 1500, 128}}), 0);
}

TEST(FiveProducts, TakeMoreRoundsOrGiveWayRatherThanMoreMemory) {
  const auto with_heads = [](int heads) { return Case{.name = "", .sizes = {1, heads, 4096}}; };
  EXPECT_GT(rounds_of(with_heads(60)), rounds_of(with_heads(10)));
  EXPECT_EQ(rounds_of(with_heads(100)), 0);
  for (int heads = 1; heads <= 100; ++heads) {
    EXPECT_LT(Planned(with_heads(heads), core::Pass::backward, kLargeDevice).schedule.workspace_bytes, 260U << 20);
  }
}

TEST(FiveProducts, HaveAConformanceCaseOfSeveralRounds) {
  EXPECT_TRUE(std::ranges::any_of(testkit::all_cases(), [](const Case& spec) {
    return spec.name.starts_with("lopsided/rounds") && rounds_of(spec, kLeastDevice) > 1;
  }));
}

TEST(Portable, PacksAndSplitsAChunkOverLongKeysUnlessBatchInvariant) {
  Case chunk{.name = "", .sizes = {1, 32, 32, 8192, 128, 8}};
  const Job fast = Planned(chunk, core::Pass::forward, kLargeDevice).schedule.jobs.front();
  EXPECT_EQ(fast.grid.head, 8);
  EXPECT_GE(fast.grid.head * fast.grid.row * fast.grid.column, kLargeDevice.compute_units);
  chunk.options.batch_invariant = true;
  const Job invariant = Planned(chunk, core::Pass::forward, kLargeDevice).schedule.jobs.front();
  EXPECT_EQ(invariant.grid.head, 32);
  EXPECT_EQ(invariant.grid.column, 1);
}

TEST(Portable, ComputesOnlyTheQuartersOfItsColumnsThatAHeadNeeds) {
  for (const auto& [dim, columns] : {std::pair{16, 32U}, {40, 48U}, {64, 64U}, {72, 96U}, {128, 128U}, {160, 96U}}) {
    const Planned planned({.name = "", .sizes = {4, 16, 1024, 1024, dim}});
    EXPECT_EQ(planned.schedule.jobs.front().pipeline.constants[kValueColumns], columns) << dim;
  }
}

TEST(Masks, TakeLittleMemoryOver128kTokens) {
  constexpr int kTokens = 1 << 17;
  const auto bytes_with = [](const Case& masked, core::Pass pass) {
    return Planned(masked, pass, kMatrixDevice).schedule.workspace_bytes -
           Planned({.name = "", .sizes = masked.sizes}, pass, kMatrixDevice).schedule.workspace_bytes;
  };
  const testkit::Sizes sizes{1, 32, kTokens};
  const testkit::BlockMask blocks{testkit::kRows | testkit::kColumns};
  for (const core::Pass pass : {core::Pass::forward, core::Pass::backward}) {
    EXPECT_LT(bytes_with({.name = "", .sizes = sizes, .ranges = testkit::KeyRanges{testkit::kRows, 1}}, pass),
              4U << 20);
    EXPECT_LT(bytes_with({.name = "", .sizes = sizes, .block_mask = blocks}, pass), 20U << 20);
  }
}

TEST(Masks, LeaveThePlainLoopAndOneDispatchForDkAndDv) {
  const Planned planned({.name = "", .sizes = {1, 1, 100}, .mask = testkit::Mask{}}, core::Pass::backward);
  EXPECT_EQ(count_of(programs::kDkDv, planned), 1);
  for (const Job& job : planned.schedule.jobs) EXPECT_EQ(job.pipeline.constants[kGeneral], 0U);
}

TEST(Masks, AreNotSearchedInAQuickCall) {
  const auto searches = [](const testkit::Sizes& sizes) {
    const Case spec{.name = "", .sizes = sizes, .bias = testkit::Bias{}};
    return count_of(programs::kLowerDense, Planned(spec, core::Pass::forward, kLargeDevice));
  };
  EXPECT_EQ(searches({1, 32, 512, 4096, 128}), 1);
  EXPECT_EQ(searches({1, 12, 512}), 0);
  EXPECT_EQ(searches({64, 32, 1, 1 << 16, 128}), 0);
}

TEST(RelativeBias, NeedsLinearMemoryWithARadiusAsLongAsTheKeys) {
  const auto bytes_at = [](int length) {
    const Case spec{.name = "", .sizes = {1, 2, length}, .relative = testkit::RelativeBias{length}};
    return Planned(spec, core::Pass::backward).schedule.workspace_bytes;
  };
  EXPECT_LE(bytes_at(1 << 18), 17 * bytes_at(1 << 14));
}

TEST(Decode, IsChosenForUpTo16QueriesUnlessBatchInvariant) {
  EXPECT_EQ(Planned({.name = "", .sizes = {1, 8, 1, 999}}).family, &kDecodeFamily);
  EXPECT_EQ(Planned({.name = "", .sizes = {1, 8, 16, 999}}).family, &kDecodeFamily);
  EXPECT_EQ(Planned({.name = "", .sizes = {1, 8, 17, 999}}).family, &kPortableFamily);
  EXPECT_EQ(Planned({.name = "", .sizes = {1, 8, 1, 999}, .options = {.batch_invariant = true}}).family,
            &kPortableFamily);
}

TEST(Decode, ReadsEachKvHeadOnceAndFillsTheDevice) {
  for (const int batch : {1, 16, 128}) {
    const Case spec{.name = "", .sizes = {batch, 64, 1, 8192, 128, 8}, .dtype = DType::f16};
    const core::Axes grid = Planned(spec, core::Pass::forward, kLargeDevice).schedule.jobs.front().grid;
    EXPECT_EQ(grid.head * grid.row, 8);
    EXPECT_GE(grid.batch * grid.head * grid.column, kLargeDevice.compute_units);
  }
}

TEST(Decode, WorksOnlyThroughTheListedKeys) {
  const auto work_with = [](int keys) {
    const Planned planned({.name = "", .sizes = {1, 8, 500, keys}, .top_k = testkit::TopK{.count = 256}});
    EXPECT_EQ(planned.family, &kDecodeFamily);
    double work = 0;
    for (const Dispatch& dispatch : planned.dispatches(planned.schedule)) work += dispatch.work;
    return work;
  };
  EXPECT_EQ(work_with(1 << 18), work_with(1 << 10));
}

TEST(Quantised, CachesAreReadInPlaceAndPrefillsUseTheMatrices) {
  for (const testkit::Encoding& encoding : testkit::kQuantised) {
    for (const int queries : {1, 999}) {
      const Case spec{.name = "", .sizes = {1, 2, queries, 999, 96}, .dtype = DType::f16};
      const Planned planned(testkit::quantised(spec, encoding, encoding), core::Pass::forward, kMatrixDevice);
      EXPECT_EQ(planned.family, queries == 1 ? &kDecodeFamily : &kSubgroupMatrixFamily) << encoding.name();
      EXPECT_EQ(planned.schedule.jobs.front().uses[BIND_K].tensor.buffer, static_cast<size_t>(core::Operand::k));
      EXPECT_EQ(planned.schedule.jobs.front().uses[BIND_V].tensor.buffer, static_cast<size_t>(core::Operand::v));
    }
  }
}

// Counts the groups of split-KV's first half.
int64_t split_kv_groups(const Case& spec) {
  for (const Job& job : Planned(spec, core::Pass::forward, kMatrixDevice).schedule.jobs) {
    if (job.pipeline.program == &programs::kDecode)
      return job.grid.batch * job.grid.head * job.grid.row * job.grid.column;
  }
  return 0;
}

TEST(MixedBatch, LaunchesNoMoreSplitsForALongerPrefill) {
  const Case cache{.name = "", .sizes = {0, 32, 0, 8192, 128, 8}, .dtype = DType::f16};
  const int64_t groups = split_kv_groups(testkit::varlen(cache, {1, 100, 1}, {}));
  EXPECT_GE(groups, kMatrixDevice.compute_units);
  EXPECT_EQ(split_kv_groups(testkit::varlen(cache, {1, 8000, 1}, {})), groups);
}

TEST(MixedBatch, IsNotPlannedWhereNoSequenceCanBeADecode) {
  Case spec{.name = "", .sizes = {0, 2, 0, 999}, .dtype = DType::f16};
  EXPECT_GT(split_kv_groups(testkit::varlen(spec, {100, 100}, {500, 100})), 0);
  EXPECT_EQ(split_kv_groups(testkit::varlen(spec, {100, 100}, {100, 100})), 0) << "these are prompts";
  spec.options.max_seqlen_q = 100;
  EXPECT_EQ(split_kv_groups(testkit::varlen(spec, {100, 100}, {500, 100})), 0) << "the hint leaves no short sequence";
}

TEST(Decode, NeedsLittleMemoryForAVastCache) {
  const Case spec{.name = "", .sizes = {4, 8, 1, 1 << 26}, .lengths = {.kv_lengths = {1, 2, 3, 4}}};
  EXPECT_LT(Planned(spec, core::Pass::forward, kLargeDevice).schedule.workspace_bytes, 1U << 20);
}

}  // namespace
}  // namespace anyattn::shader
