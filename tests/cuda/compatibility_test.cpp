#include "cuda/host/compatibility.hpp"

#include <gtest/gtest.h>

#include <utility>

namespace anyattn::cuda {
namespace {

Build release() { return {{75, 80, 87, 89, 90, 100, 120}, {100}, 13020}; }

TEST(Compatibility, AGpuWithMachineCodeNeedsNoRecentDriver) {
  for (const auto& [capability, architecture] :
       {std::pair{75, 75}, {80, 80}, {86, 80}, {87, 87}, {89, 89}, {90, 90}, {103, 100}, {121, 120}}) {
    EXPECT_EQ(objection_to_gpu(capability, 13000, release()), "");
    EXPECT_EQ(code_for(capability, release()).architecture, architecture);
    EXPECT_FALSE(code_for(capability, release()).is_ptx);
  }
}

TEST(Compatibility, AnyOtherNeedsADriverThatCanCompileThePtx) {
  for (const int capability : {110, 130}) {
    EXPECT_EQ(code_for(capability, release()).architecture, 100);
    EXPECT_EQ(objection_to_gpu(capability, 13020, release()), "");
    EXPECT_NE(
        objection_to_gpu(capability, 13000, release()).find("supports CUDA 13.0, but anyattn was built with CUDA 13.2"),
        std::string::npos);
  }
}

TEST(Compatibility, OrinSharesNoMachineCode) {
  EXPECT_TRUE(code_for(87, {{80}, {80}, 13000}).is_ptx);
  EXPECT_TRUE(code_for(89, {{87}, {87}, 13000}).is_ptx);
}

TEST(Compatibility, AGpuWithoutCodeIsNamed) {
  EXPECT_EQ(objection_to_gpu(70, 13020, release()), "compute capability 7.0 is below 7.5");
  EXPECT_EQ(objection_to_gpu(86, 13000, {{90}, {90}, 13000}),
            "this build has no kernels for compute capability 8.6; build anyattn on this machine, or with 86 in "
            "ANYATTN_CUDA_ARCHITECTURES");
}

}  // namespace
}  // namespace anyattn::cuda
