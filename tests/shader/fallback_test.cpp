// This test poses as an NVIDIA GPU whose driver orders a matrix's elements otherwise. It runs nothing.
#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "shader/backend.hpp"
#include "tests/shader/planned.hpp"

namespace anyattn::shader {
namespace {

using testing::Each;
using testing::IsEmpty;
using testing::Not;
using testing::StartsWith;

std::vector<std::string> compiled;  // These are the names of the matrix programs.

class IdleDriver final : public drivers::Driver {
 public:
  void compile(const drivers::Pipeline& pipeline) override {
    if (pipeline.subgroup_size != 0) compiled.emplace_back(pipeline.program->name);
  }

  drivers::Memory allocate(uint64_t /*bytes*/) override { return {}; }
  void upload(const drivers::Binding& /*to*/, const std::byte* /*host*/) override {}
  void download(const drivers::Binding& /*from*/, std::byte* /*host*/) override {}
  void record(const drivers::Command& /*command*/) override {}
  void submit() override {}
  void wait() override {}
  double time(const std::function<void()>& /*work*/) override { return 0; }
};

core::Problem problem_in(DType dtype) {
  const Case spec{.name = "", .sizes = {1, 2, 300}, .dtype = dtype};
  return core::Problem::validated(core::Pass::forward, spec.options.c(),
                                  testkit::BufferLayout(spec).operands(nullptr).c());
}

// Only NVIDIA's own programs take f32, which tells the two sets apart.
std::string fails_nvidias_programs(const std::shared_ptr<core::Device>& twin, const std::string& kernel,
                                   const Variant& /*variant*/) {
  const bool is_nvidias = choose_kernel(*twin, problem_in(DType::f32), nullptr).name() == kernel;
  return kernel == kSubgroupMatrixFamily.name && is_nvidias ? kernel + " is wrong" : "";
}

TEST(Fallback, AnotherLayoutOnNvidiaKeepsTheMatrixUnits) {
  const drivers::Adapter adapter{
      .description = "", .capabilities = kNvidiaDevice, .open = [] { return std::make_unique<IdleDriver>(); }};
  const auto posing = device("vulkan:test", adapter, fails_nvidias_programs);
  const core::Problem problem = problem_in(DType::f16);
  const core::Kernel& kernel = choose_kernel(*posing, problem, nullptr);
  EXPECT_STREQ(kernel.name(), kSubgroupMatrixFamily.name);
  EXPECT_FALSE(kernel.is_faulty());
  std::ignore = kernel.prepare(problem);
  EXPECT_THAT(compiled, AllOf(Not(IsEmpty()), Each(StartsWith("Square"))));
  EXPECT_STREQ(choose_kernel(*posing, problem_in(DType::f32), nullptr).name(), kPortableFamily.name);
}

}  // namespace
}  // namespace anyattn::shader
