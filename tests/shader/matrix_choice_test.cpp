// These tests check which matrix programs the planner chooses, and how it divides their work.
#include <gtest/gtest.h>

#include <set>
#include <string>

#include "shader/matrix_programs.hpp"
#include "tests/shader/planned.hpp"

namespace anyattn::shader {
namespace {

Planned on_nvidia(const Case& spec, core::Pass pass = core::Pass::forward) {
  return Planned(spec, pass, kNvidiaDevice);
}

Case in_f16(const testkit::Sizes& sizes) { return {.name = "", .sizes = sizes, .dtype = DType::f16}; }

const Job& matrix_job_of(const Planned& planned) {
  return *std::ranges::find_if(planned.schedule.jobs, [](const Job& job) { return job.pipeline.subgroup_size != 0; });
}

int64_t groups_of(const Job& job) { return job.grid.batch * job.grid.head * job.grid.row * job.grid.column; }

TEST(Matrices, ServeOnlyTheDtypesAndSizesThatTheDeviceHas) {
  const auto family_for = [](DType dtype, int dim, const drivers::Capabilities& device) -> std::string {
    return Planned({.name = "", .sizes = {1, 2, 100, 100, dim}, .dtype = dtype}, core::Pass::backward, device)
        .family->name;
  };
  EXPECT_EQ(family_for(DType::f16, 256, kMatrixDevice), "subgroup-matrix");
  EXPECT_EQ(family_for(DType::bf16, 64, kMatrixDevice), "portable");
  EXPECT_EQ(family_for(DType::f32, 64, kMatrixDevice), "portable");
  drivers::Capabilities smaller = kMatrixDevice;
  smaller.shared_bytes = 32 << 10;
  EXPECT_EQ(family_for(DType::f16, 128, smaller), "subgroup-matrix");
  EXPECT_EQ(family_for(DType::f16, 256, smaller), "portable");
  smaller.subgroup_size = 64;
  EXPECT_EQ(family_for(DType::f16, 128, smaller), "portable");
}

TEST(Matrices, TakeShortTilesWhereTallOnesWouldLeaveTheDeviceIdle) {
  const auto block_q_for = [](int heads) {
    return Planned({.name = "", .sizes = {1, heads, 512, 512, 64}, .dtype = DType::f16}, core::Pass::forward,
                   kMatrixDevice)
        .schedule.block_q;
  };
  EXPECT_LT(block_q_for(4), block_q_for(64));
}

TEST(Matrices, TakeF32OnlyWhereSixProductsAreFasterThanOne) {
  const Case spec{.name = "", .sizes = {1, 20, 1500}};
  drivers::Capabilities consumer = kNvidiaDevice;
  consumer.has_fast_matrices = false;
  for (const core::Pass pass : passes_of(spec)) {
    EXPECT_EQ(on_nvidia(spec, pass).family, &kSubgroupMatrixFamily);
    EXPECT_EQ(Planned(spec, pass, consumer).family, &kPortableFamily);
  }
}

TEST(Matrices, FitTheirTilesToShortSequences) {
  for (const int length : {16, 32, 64, 128}) {
    EXPECT_EQ(on_nvidia(in_f16({4096, 8, length, length, 32})).schedule.block_q, length);
  }
  EXPECT_EQ(on_nvidia(in_f16({4096, 8, 16, 16}), core::Pass::backward).schedule.block_q, 16);
}

TEST(Matrices, ComputeOnlyTheFragmentsThatEachHeadDimNeeds) {
  for (const auto& [dim, columns] : {std::pair{8, 16U}, {40, 48U}, {72, 80U}, {160, 160U}, {576, 576U}}) {
    Case spec = in_f16({4, 16, 1024, 1024, dim});
    spec.sizes.value_dim = 32;
    const Planned planned = on_nvidia(spec);
    EXPECT_EQ(matrix_job_of(planned).pipeline.constants[kHeadColumns], columns);
    EXPECT_EQ(matrix_job_of(planned).pipeline.constants[kValueColumns], 32);
  }
}

TEST(Matrices, ReadEachKvHeadOnceAndFillTheDeviceForAnyFewQueries) {
  for (const int queries : {1, 4, 7, 16, 17, 32}) {
    const Planned planned = on_nvidia(in_f16({1, 32, queries, 32768, 128, 8}));
    ASSERT_EQ(planned.family, &kSubgroupMatrixFamily) << queries;
    const Job& job = matrix_job_of(planned);
    EXPECT_EQ(job.grid.head, 8) << queries;
    EXPECT_LE(job.grid.row, 2) << queries;
    EXPECT_GE(groups_of(job), 0.9 * kNvidiaDevice.compute_units) << queries;
  }
}

TEST(Matrices, PackAndSplitARaggedStep) {
  Case cache = in_f16({0, 32, 0, 32768, 128, 4});
  cache.options.max_seqlen_q = 8;
  const Planned planned = on_nvidia(testkit::varlen(cache, {8, 2}, {}));
  EXPECT_EQ(matrix_job_of(planned).grid.head, 4);
  EXPECT_GE(groups_of(matrix_job_of(planned)), kNvidiaDevice.compute_units);
}

TEST(Matrices, NeitherSplitACallThatFillsTheDeviceNorPackHeadsThatDiffer) {
  EXPECT_EQ(on_nvidia(in_f16({4, 16, 4096, 4096, 128})).schedule.jobs.size(), 1);
  Case spec = in_f16({8, 32, 20, 8192, 128, 8});
  spec.options.dropout = 0.1;
  EXPECT_EQ(matrix_job_of(on_nvidia(spec)).grid.head, 32);
}

TEST(Matrices, LeaveToDecodeTheFewRowsThatItReadsFaster) {
  const Case plain = in_f16({16, 32, 1, 8192, 128, 8});
  EXPECT_EQ(on_nvidia(plain).family, &kSubgroupMatrixFamily);
  EXPECT_EQ(Planned(plain, core::Pass::forward, kMatrixDevice).family, &kDecodeFamily) << "its tiles are tall";
  EXPECT_EQ(on_nvidia(testkit::quantised(plain, Format::q8_0, Format::q8_0)).family, &kDecodeFamily);
  EXPECT_EQ(on_nvidia(in_f16({16, 16, 1, 8192, 512, 1})).family, &kDecodeFamily);
  EXPECT_EQ(on_nvidia(in_f16({16, 128, 1, 8192, 512, 1})).family, &kSubgroupMatrixFamily);
}

// Gives none if the family does not take the case.
std::vector<Job> matrix_jobs_of(const Case& spec, core::Pass pass) {
  const auto problem =
      core::Problem::validated(pass, spec.options.c(), testkit::BufferLayout(spec).operands(nullptr).c());
  const Family& family = kSubgroupMatrixFamily;
  const bool takes =
      core::unsupported_part(family.support, problem).empty() && family.objection(problem, kNvidiaDevice).empty();
  return takes ? family.plan(problem, kNvidiaDevice, false).jobs : std::vector<Job>();
}

// Only a GPU can run these programs, so `anyattn check` there must reach them all.
TEST(Matrices, EachOfNvidiasProgramsHasAConformanceCase) {
  std::set<const drivers::Program*> used;
  for (Case spec : testkit::all_cases()) {
    if (spec.large) continue;
    for (const int block_q : spec.every_block_size ? std::vector{0, 16, 32, 64, 128} : std::vector{0}) {
      spec.options.block_q = block_q;
      for (const core::Pass pass : passes_of(spec)) {
        for (const Job& job : matrix_jobs_of(spec, pass)) used.insert(job.pipeline.program);
      }
    }
  }
  for (const MatrixProgram& each : programs::kMatrixPrograms) {
    EXPECT_TRUE(!each.has_nvidia_layout || used.contains(each.program)) << each.program->name;
  }
}

}  // namespace
}  // namespace anyattn::shader
