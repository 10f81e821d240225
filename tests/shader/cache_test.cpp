// These tests cover what is kept of compiled pipelines between processes.
#include <gmock/gmock.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <future>
#include <map>
#include <mutex>
#include <vector>

#include "drivers/disk_cache.hpp"
#include "tests/shader/vulkan_fixture.hpp"

namespace anyattn::tests {
namespace {

namespace fs = std::filesystem;
using drivers::DiskCache;
using testing::SizeIs;

// Sets an environment variable, or with null removes it, for as long as it lives.
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    set(value);
  }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { set(before_ ? before_->c_str() : nullptr); }

 private:
  void set(const char* value) const { std::ignore = value == nullptr ? unsetenv(name_) : setenv(name_, value, 1); }

  const char* name_;
  std::optional<std::string> before_;
};

struct Scratch {
  Scratch() { fs::create_directory(root); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { fs::remove_all(root); }

  [[nodiscard]] std::vector<fs::path> files() const { return {fs::directory_iterator(folder), {}}; }

  fs::path root = fs::path(testing::TempDir()) / ("anyattn-cache-" + std::to_string(getpid()));
  fs::path folder = root / "made" / "on demand";
};

TEST(DiskCache, GivesBackWhatAnotherStoredAndMakesNoFolderToRead) {
  const Scratch scratch;
  const std::string value("with\0zero\n", 10);
  EXPECT_EQ(DiskCache(scratch.folder).load("key"), "");
  EXPECT_TRUE(fs::is_empty(scratch.root));
  DiskCache(scratch.folder).store("key", value);
  EXPECT_EQ(DiskCache(scratch.folder).load("key"), value);
  EXPECT_EQ(DiskCache(scratch.folder).load("other"), "");
  EXPECT_EQ(fs::status(scratch.folder).permissions(), fs::perms::owner_all);
}

TEST(DiskCache, MissesOnADamagedOrForeignFileAndReplacesIt) {
  const Scratch scratch;
  DiskCache cache(scratch.folder);
  cache.store("other", "other's value");
  const fs::path foreign = scratch.root / "foreign";
  fs::rename(scratch.files().at(0), foreign);
  const std::vector<std::function<void(const fs::path&)>> damages = {
      [](const fs::path& file) { fs::resize_file(file, 0); },
      [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) - 1); },
      [](const fs::path& file) { fs::resize_file(file, uint64_t{1} << 32); },
      [](const fs::path& file) { std::fstream(file).seekp(-1, std::ios::end) << '?'; },
      [&](const fs::path& file) { fs::copy_file(foreign, file, fs::copy_options::overwrite_existing); }};
  for (const auto& damage : damages) {
    cache.store("key", "value");
    ASSERT_EQ(cache.load("key"), "value");
    ASSERT_THAT(scratch.files(), SizeIs(1));
    damage(scratch.files()[0]);
    EXPECT_EQ(cache.load("key"), "");
  }
}

TEST(DiskCache, LeavesAloneAFolderThatItCannotMakeOrTrust) {
  const Scratch scratch;
  std::ofstream(scratch.root / "file") << "in the way";
  DiskCache blocked(scratch.root / "file" / "folder");
  blocked.store("key", "value");
  EXPECT_EQ(blocked.load("key"), "");

  DiskCache cache(scratch.folder);
  cache.store("key", "value");
  fs::permissions(scratch.folder, fs::perms::all);
  EXPECT_EQ(cache.load("key"), "");
  cache.store("other", "value");
  EXPECT_THAT(scratch.files(), SizeIs(1));
}

TEST(DiskCache, EvictsItsOwnFilesThatWereUsedLongestAgo) {
  const Scratch scratch;
  const std::string value(1000, 'x');
  DiskCache cache(scratch.folder, 3500);
  for (const char* key : {"a", "b", "c"}) {
    cache.store(key, value);
    std::ofstream(scratch.folder / "notes.txt") << value << value << value << value;
    for (const fs::path& file : scratch.files())
      fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
  }
  EXPECT_EQ(cache.load("a"), value);
  cache.store("d", value);
  EXPECT_EQ(cache.load("b"), "");
  for (const char* key : {"a", "c", "d"}) EXPECT_EQ(cache.load(key), value) << key;
  EXPECT_TRUE(fs::exists(scratch.folder / "notes.txt"));
}

TEST(DiskCache, WritersThatShareNothingButTheFolderLeaveWholeFiles) {
  const Scratch scratch;
  constexpr size_t kBytes = 1 << 16;
  const auto write_and_read = [&](char letter) {
    DiskCache cache(scratch.folder);
    for (int round = 0; round < 50; ++round) {
      cache.store("key", std::string(kBytes, letter));
      const std::string found = cache.load("key");
      ASSERT_EQ(found.size(), kBytes);
      ASSERT_EQ(found.find_first_not_of(found[0]), std::string::npos);
    }
  };
  std::vector<std::future<void>> writers;
  for (const char letter : {'a', 'b', 'c', 'd'})
    writers.push_back(std::async(std::launch::async, write_and_read, letter));
  writers.clear();
  EXPECT_THAT(scratch.files(), SizeIs(1));
}

TEST(DiskCache, TheEnvironmentChoosesTheFolder) {
  const Scratch scratch;
  const auto folder_with = [](const char* named, const char* caches, const fs::path& home) {
    const Variable first("ANYATTN_PIPELINE_CACHE", named);
    const Variable second("XDG_CACHE_HOME", caches);
    const Variable third("HOME", home.c_str());
    return DiskCache::usual_folder();
  };
  EXPECT_EQ(folder_with("0", "/caches", scratch.root), "");
  EXPECT_EQ(folder_with("named", "/caches", scratch.root), fs::current_path() / "named");
  EXPECT_EQ(folder_with(nullptr, "/caches", scratch.root), "/caches/anyattn");
  EXPECT_THAT(folder_with(nullptr, "relative", scratch.root).string(), testing::StartsWith(scratch.root.string()));
  EXPECT_EQ(folder_with(nullptr, nullptr, scratch.root / "absent"), "");
}

// lavapipe puts nothing in a pipeline cache. Under this a device does, and counts the pipelines that it had to compile.
class CachingDevice {
 public:
  static inline int compiled = 0;
  static inline bool refuses_data = false;

  CachingDevice() {
    compiled = 0;
    refuses_data = false;
  }

 private:
  static inline std::mutex mutex_;
  static inline std::map<VkPipelineCache, std::string> data_;

  Replaced<PFN_vkCreatePipelineCache> create_{
      &Api::vkCreatePipelineCache,
      [](VkDevice device, const VkPipelineCacheCreateInfo* info, const VkAllocationCallbacks*, VkPipelineCache* cache) {
        if (refuses_data && info->initialDataSize > 0) return VK_ERROR_INITIALIZATION_FAILED;
        const VkPipelineCacheCreateInfo empty{.sType = info->sType};
        const VkResult result = Replaced<PFN_vkCreatePipelineCache>::real(device, &empty, nullptr, cache);
        const std::scoped_lock lock(mutex_);
        data_[*cache] = std::string_view(static_cast<const char*>(info->pInitialData), info->initialDataSize);
        return result;
      }};
  Replaced<PFN_vkCreateComputePipelines> compile_{
      &Api::vkCreateComputePipelines,
      [](VkDevice device, VkPipelineCache cache, uint32_t count, const VkComputePipelineCreateInfo* info,
         const VkAllocationCallbacks*, VkPipeline* pipeline) {
        if (const std::scoped_lock lock(mutex_); cache == VK_NULL_HANDLE || data_.at(cache).empty()) {
          data_[cache] = std::string(sizeof(VkPipelineCacheHeaderVersionOne), 'h') + std::to_string(++compiled);
        }
        return Replaced<PFN_vkCreateComputePipelines>::real(device, cache, count, info, nullptr, pipeline);
      }};
  Replaced<PFN_vkGetPipelineCacheData> read_{&Api::vkGetPipelineCacheData,
                                             [](VkDevice, VkPipelineCache cache, size_t* bytes, void* to) {
                                               const std::scoped_lock lock(mutex_);
                                               *bytes = data_.at(cache).size();
                                               if (to != nullptr) std::memcpy(to, data_.at(cache).data(), *bytes);
                                               return VK_SUCCESS;
                                             }};
};

TEST_F(Vulkan, ADeviceThatStartsLaterCompilesOnlyWhatIsNew) {
  const Scratch scratch;
  const CachingDevice caching;
  const auto compiled_for = [&](DType dtype, const fs::path& folder) {
    const Variable named("ANYATTN_PIPELINE_CACHE", folder.c_str());
    const Problem problem(start(), {.name = "few", .sizes = {1, 1, 2, 9}, .dtype = dtype});
    problem.run(Pass::forward);
    EXPECT_EQ(problem.faults(Pass::forward), "");
    return std::exchange(CachingDevice::compiled, 0);
  };
  const int cold = compiled_for(DType::f32, scratch.folder);
  ASSERT_GT(cold, 0);
  EXPECT_THAT(scratch.files(), SizeIs(cold));
  EXPECT_EQ(compiled_for(DType::f32, scratch.folder), 0);
  EXPECT_GT(compiled_for(DType::f16, scratch.folder), 0);
  EXPECT_EQ(compiled_for(DType::f32, "0"), cold);
  CachingDevice::refuses_data = true;
  EXPECT_EQ(compiled_for(DType::f32, scratch.folder), cold);
  CachingDevice::refuses_data = false;

  const Replaced updated(&Api::vkGetPhysicalDeviceProperties,
                         [](VkPhysicalDevice device, VkPhysicalDeviceProperties* all) {
                           Replaced<PFN_vkGetPhysicalDeviceProperties>::real(device, all);
                           ++all->driverVersion;
                         });
  adapter.open = drivers::vulkan_adapters().front().open;
  EXPECT_EQ(compiled_for(DType::f32, scratch.folder), cold);
}

}  // namespace
}  // namespace anyattn::tests
