// The real planner runs the shipped WGSL in Chromium's WebGPU, whose compiler is stricter than wgpu's.
#include "tests/webgpu/chromium.hpp"

#include <gmock/gmock.h>

#include <charconv>
#include <fstream>
#include <map>
#include <sstream>

#include "api/boundary.hpp"
#include "drivers/webgpu/aliasing.hpp"
#include "shader/backend.hpp"
#include "shader/programs.hpp"
#include "tests/sample.hpp"
#include "tests/webgpu/shared_buffers.hpp"

namespace anyattn::webgpu_test {
namespace {

using drivers::webgpu::Access;
using nlohmann::json;

std::string hex_of(std::span<const std::byte> bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string hex;
  for (const std::byte byte : bytes)
    hex += {kDigits[static_cast<int>(byte) / 16], kDigits[static_cast<int>(byte) % 16]};
  return hex;
}

// A Page runs page.js.
class Page {
 public:
  Page() {
    chromium_.evaluate((std::stringstream() << std::ifstream(ANYATTN_PAGE_SCRIPT).rdbuf()).str());
    chromium_.evaluate(fmt::format("start({})", drivers::kStorageBindings));
  }

  json call(const char* function, const json& arguments) {
    return chromium_.evaluate(fmt::format("checked(() => {}(...{}))", function, arguments.dump()));
  }

 private:
  Chromium chromium_{ANYATTN_CHROMIUM};
};

class PageDriver final : public drivers::Driver {
 public:
  drivers::Memory allocate(uint64_t bytes) override {
    page_.call("release", json::array({std::exchange(unused_, {})}));
    page_.call("allocate", {++last_buffer_, bytes});
    return std::make_shared<Buffer>(last_buffer_, unused_);
  }

  void upload(const drivers::Binding& to, const std::byte* host) override {
    page_.call("upload", {id_of(to), to.offset, hex_of({host, to.bytes})});
  }

  void download(const drivers::Binding& from, std::byte* host) override {
    const std::string hex = page_.call("download", {id_of(from), from.offset, from.bytes});
    for (size_t index = 0; index < from.bytes; ++index) {
      std::from_chars(&hex[2 * index], &hex[2 * index + 2], reinterpret_cast<uint8_t&>(host[index]), 16);
    }
  }

  void compile(const drivers::Pipeline& pipeline) override {
    const auto [entry, is_new] = pipelines_.emplace(pipeline, pipelines_.size());
    if (!is_new) return;
    json types;
    for (const Access access : drivers::webgpu::accesses_of(*pipeline.program)) {
      types += access == Access::none ? json() : json(access == Access::read ? "read-only-storage" : "storage");
    }
    types += "uniform";
    page_.call("compile", {entry->second, pipeline.program->wgsl, pipeline.constants, types});
  }

  void record(const drivers::Command& command) override {
    for (const drivers::Command& each : aliasing_.resolved(command)) dispatch(each);
  }

  void dispatch(const drivers::Command& command) {
    json bindings;
    for (const drivers::Binding& binding : command.bindings) {
      bindings +=
          binding.memory ? json{{"id", id_of(binding)}, {"offset", binding.offset}, {"size", binding.bytes}} : json();
    }
    std::string uniforms = hex_of(command.uniforms);
    uniforms.resize(size_t{2} * drivers::kUniformBytes, '0');
    page_.call("dispatch", {pipelines_.at(command.pipeline), bindings, uniforms, command.groups});
  }

  // The page submits each command, and a download waits.
  void submit() override {}
  void wait() override {}
  double time(const std::function<void()>& /*work*/) override { throw std::logic_error("the page has no clock"); }

 private:
  struct Buffer {
    Buffer(int number, std::vector<int>& when_unused) : id(number), unused(when_unused) {}
    ~Buffer() { unused.push_back(id); }

    int id;
    std::vector<int>& unused;
  };

  static int id_of(const drivers::Binding& binding) { return static_cast<const Buffer*>(binding.memory.get())->id; }

  Page page_;
  int last_buffer_ = 0;
  std::vector<int> unused_;
  std::map<drivers::Pipeline, size_t> pipelines_;
  drivers::webgpu::Aliasing aliasing_{*this};
};

class InChromium : public testing::Test {
 protected:
  static Device device() {
    const drivers::Adapter adapter{.description = "Chromium",
                                   .capabilities = {.language = drivers::Language::wgsl},
                                   .open = [] { return std::make_unique<PageDriver>(); }};
    return Device(new anyattn_device{shader::device("chromium", adapter, nullptr)});
  }

  void SetUp() override {
    if (!std::filesystem::exists(ANYATTN_CHROMIUM)) GTEST_SKIP() << "CMake did not find Chromium";
  }
};

TEST_F(InChromium, EveryProgramCompilesWithoutWarning) {
  Page page;
  int examined = 0;
  for (const shader::Program* program : shader::programs::kAll) {
    if (program->wgsl.empty()) continue;
    EXPECT_EQ(page.call("examine", json::array({program->wgsl})), json::array()) << program->name;
    ++examined;
  }
  EXPECT_GT(examined, 0);
  const char* uneven_barrier = R"(@compute @workgroup_size(2) fn main(@builtin(local_invocation_index) thread: u32) {
                                    if (thread == 0) { workgroupBarrier(); } })";
  EXPECT_THAT([&] { page.call("examine", json::array({uneven_barrier})); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("uniform control flow")));
}

// Unlike wgpu, Chromium checks that writable bindings do not overlap.
TEST_F(InChromium, OnlyResolvedCommandsMayShareABuffer) {
  static constexpr drivers::Program kSplit{.name = "Split", .threads = 1, .wgsl = R"(
    @binding(0) @group(0) var<storage, read> source: array<u32>;
    @binding(1) @group(0) var<storage, read_write> sums: array<u32>;
    @binding(2) @group(0) var<storage, read_write> products: array<u32>;
    @compute @workgroup_size(1) fn main() { sums[2] = source[0] + source[1]; products[3] = source[0] * source[1]; })"};
  PageDriver driver;
  const drivers::Binding all{driver.allocate(16), 0, 16};
  std::array<uint32_t, 4> words{3, 5, 99, 99};
  driver.upload(all, reinterpret_cast<const std::byte*>(words.data()));
  driver.compile({&kSplit});
  const drivers::Command command{.pipeline = {&kSplit}, .bindings = {all, all, all}, .groups = 1};
  EXPECT_THROW(driver.dispatch(command), std::runtime_error);
  driver.record(command);
  driver.download(all, reinterpret_cast<std::byte*>(words.data()));
  EXPECT_THAT(words, testing::ElementsAre(3, 5, 8, 15));
}

TEST_F(InChromium, DISABLED_OperandsMayShareABufferInDecode) {
  const Device chromium = device();
  expect_self_attention(chromium, 2);
  expect_fused_operands(chromium, 2, Pass::forward);
}

TEST_F(InChromium, DISABLED_OperandsMayShareABufferInBothPasses) {
  const Device chromium = device();
  expect_self_attention(chromium, 40);
  for (const Pass pass : {Pass::forward, Pass::backward}) expect_fused_operands(chromium, 40, pass);
}

// SwiftShader takes some 20 seconds over each tiled pipeline, so these few cases share theirs.
TEST_F(InChromium, DISABLED_BothPassesAreRight) {
  tests::expect_conformance(
      device(), {{.name = "plain", .sizes = {.heads = 2, .q_len = 70}, .options = {.causal = true}},
                 {.name = "general",
                  .sizes = {.batch = 2, .heads = 4, .q_len = 37, .kv_len = 90, .head_dim = 40, .kv_heads = 2},
                  .dtype = DType::f16,
                  .options = {.causal = true, .softcap = 20, .dropout = 0.25, .seed = 7},
                  .mask = testkit::Mask{},
                  .alibi = testkit::kHeads,
                  .sinks = true}});
}

}  // namespace
}  // namespace anyattn::webgpu_test
