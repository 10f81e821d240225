#include "cuda/host/compatibility.hpp"

#include <gtest/gtest.h>

namespace anyattn::cuda {
namespace {

TEST(Compatibility, AGpuWithBinariesNeedsNoRecentDriver) {
  for (const int capability : {80, 86, 89, 90}) EXPECT_EQ(objection_to_gpu(capability, 12020, 12090), "");
}

TEST(Compatibility, AnyOtherNeedsADriverThatCanCompileThePtx) {
  for (const int capability : {87, 100, 120}) {
    EXPECT_EQ(objection_to_gpu(capability, 12090, 12090), "");
    EXPECT_NE(
        objection_to_gpu(capability, 12080, 12090).find("supports CUDA 12.8, but anyattn was built with CUDA 12.9"),
        std::string::npos);
  }
}

TEST(Compatibility, AnOldGpuIsNamed) {
  EXPECT_EQ(objection_to_gpu(75, 13000, 13000), "compute capability 7.5 is below 8.0");
}

}  // namespace
}  // namespace anyattn::cuda
