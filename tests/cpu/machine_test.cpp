#include "os/machine.hpp"

#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "cpu/backend.hpp"
#include "cpu/targets.hpp"

namespace anyattn::cpu {
namespace {

namespace fs = std::filesystem;

class Quota : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root_); }

  void write(const std::string& name, const std::string& text) const {
    fs::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text << '\n';
  }

  [[nodiscard]] std::optional<int> quota() const { return os::cgroup_cpu_quota(root_); }

 private:
  fs::path root_ = fs::path(testing::TempDir()) / ("anyattn-quota-" + std::to_string(getpid()));
};

TEST_F(Quota, IsAbsentWithoutCgroupsOrLimits) {
  EXPECT_EQ(quota(), std::nullopt);
  write("proc/self/cgroup", "0::/job\n3:cpu,cpuacct:/");
  write("sys/fs/cgroup/job/cpu.max", "max 100000");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(quota(), std::nullopt);
}

TEST_F(Quota, IsTheTightestAmongTheAncestorsRoundedUp) {
  write("proc/self/cgroup", "0::/pods/pod:1/job");
  write("sys/fs/cgroup/pods/pod:1/job/cpu.max", "800000 100000");
  EXPECT_EQ(quota(), 8);
  write("sys/fs/cgroup/pods/cpu.max", "250000 100000");
  EXPECT_EQ(quota(), 3);
}

TEST_F(Quota, IsFoundInAVersion1Container) {
  write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  write("sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "100000");
  write("sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000");
  EXPECT_EQ(quota(), 2);
}

class ThreadCount : public testing::Test {
 protected:
  void SetUp() override { unsetenv("OMP_NUM_THREADS"); }

  void TearDown() override {
    unsetenv("OMP_NUM_THREADS");
    set_num_threads(0);
  }
};

TEST_F(ThreadCount, FollowsOmpNumThreadsUnlessItWasSet) {
  const int cpus = os::available_cpus();
  for (const auto& [text, count] :
       {std::pair{"1", 1}, {" 37,2", 37}, {"", cpus}, {"0", cpus}, {"-3", cpus}, {"all", cpus}}) {
    setenv("OMP_NUM_THREADS", text, 1);
    set_num_threads(0);
    EXPECT_EQ(num_threads(), count) << text;
    set_num_threads(5);
    EXPECT_EQ(num_threads(), 5) << text;
  }
}

TEST_F(ThreadCount, IsWhatWasSetUntilTheDefaultIsRestored) {
  set_num_threads(37);
  EXPECT_THROW(set_num_threads(-1), core::Error);
  EXPECT_EQ(num_threads(), 37);
  set_num_threads(0);
  EXPECT_EQ(num_threads(), os::available_cpus());
}

#ifdef __linux__
TEST_F(ThreadCount, FollowsTheAffinity) {
  cpu_set_t all{};
  cpu_set_t one{};
  ASSERT_EQ(sched_getaffinity(0, sizeof all, &all), 0);
  CPU_SET(sched_getcpu(), &one);
  ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
  set_num_threads(0);
  EXPECT_EQ(num_threads(), 1);
  ASSERT_EQ(sched_setaffinity(0, sizeof all, &all), 0);
}
#endif

#if defined(__linux__) && defined(__x86_64__)
TEST(Targets, AreThoseThatTheSystemListsBestFirst) {
  std::ifstream info("/proc/cpuinfo");
  const std::set<std::string> words{std::istream_iterator<std::string>(info), {}};
  std::vector<std::string> expected;
  if (words.contains("avx512_bf16") && words.contains("AuthenticAMD")) expected.emplace_back("avx512-bf16");
  if (words.contains("avx512vl")) expected.emplace_back("avx512");
  if (words.contains("avx2")) expected.emplace_back("avx2");
  expected.emplace_back("portable");

  std::vector<std::string> found;
  for (const Target& target : supported_targets()) found.emplace_back(target.name);
  // The system may list AMX and still refuse it.
  if (words.contains("amx_bf16") && found.front() == "amx") expected.insert(expected.begin(), {"amx", "amx-f16"});
  EXPECT_EQ(found, expected);
}
#endif

}  // namespace
}  // namespace anyattn::cpu
