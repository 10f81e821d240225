#include <algorithm>
#include <deque>
#include <exception>
#include <utility>

#include "core/error.hpp"
#include "drivers/vulkan/recording.hpp"

namespace anyattn::drivers::vulkan {
namespace {

constexpr uint64_t kStagingBytes = 8 << 20;
constexpr size_t kMaxBatchesInFlight = 64;

VkCommandBuffer new_command_buffer(const Context& context, VkCommandPool pool) {
  const VkCommandBufferAllocateInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                         .commandPool = pool,
                                         .level = VK_COMMAND_BUFFER_LEVEL_PRIMARY,
                                         .commandBufferCount = 1};
  VkCommandBuffer commands = VK_NULL_HANDLE;
  check(api().vkAllocateCommandBuffers(context.device.get(), &info, &commands), "making a command buffer");
  return commands;
}

// A Batch is a command buffer of the driver's own, with its fence. It is used again and again.
class Batch {
 public:
  Batch(const Context& context, const Pipelines& pipelines)
      : context_(context),
        pool_(create(
            context.device, api().vkCreateCommandPool, api().vkDestroyCommandPool,
            {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = context.physical.queue_family},
            "making a command pool")),
        fence_(create(context.device, api().vkCreateFence, api().vkDestroyFence,
                      {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO}, "making a fence")),
        commands_(new_command_buffer(context, pool_.get())),
        recording_(context, pipelines, commands_) {}

  void begin() {
    VkFence fence = fence_.get();
    check(api().vkResetFences(context_.device.get(), 1, &fence), "resetting a fence");
    check(api().vkResetCommandPool(context_.device.get(), pool_.get(), 0), "resetting a command pool");
    const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                        .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
    check(api().vkBeginCommandBuffer(commands_, &info), "recording commands");
  }

  Recording& recording() { return recording_; }

  void submit() const {
    check(api().vkEndCommandBuffer(commands_), "recording commands");
    const VkSubmitInfo info{
        .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands_};
    check(api().vkQueueSubmit(context_.queue, 1, &info, fence_.get()), "submitting work");
  }

  // Tells whether it has run, in which case it lets go of its buffers.
  bool finish(bool wait) {
    VkFence fence = fence_.get();
    const VkResult result = wait ? api().vkWaitForFences(context_.device.get(), 1, &fence, VK_TRUE, UINT64_MAX)
                                 : api().vkGetFenceStatus(context_.device.get(), fence);
    check(result, "running work");
    if (result != VK_SUCCESS) return false;
    recording_.clear();
    return true;
  }

 private:
  const Context& context_;
  Owned<VkCommandPool> pool_;
  Owned<VkFence> fence_;
  VkCommandBuffer commands_;
  Recording recording_;
};

class VulkanDriver final : public Driver {
 public:
  explicit VulkanDriver(Context context) : context_(std::move(context)) {}
  ~VulkanDriver() override {
    try {
      retire(0);
    } catch (const core::Error&) {  // NOLINT(bugprone-empty-catch): A lost device runs nothing more.
    }
  }

  Memory allocate(uint64_t bytes) override {
    retire(kMaxBatchesInFlight);
    const auto buffer = std::make_shared<Buffer>(context_, bytes, Place::device);
    return {buffer, buffer->handle()};
  }

  void upload(const Binding& to, const std::byte* host) override {
    for (uint64_t done = 0; done < to.bytes; done += kStagingBytes) {
      const uint64_t bytes = std::min(kStagingBytes, to.bytes - done);
      std::copy_n(host + done, bytes, staging_.mapped());
      copy(staging_.handle(), handle_of(to), {0, to.offset + done, bytes});
    }
  }

  void download(const Binding& from, std::byte* host) override {
    for (uint64_t done = 0; done < from.bytes; done += kStagingBytes) {
      const uint64_t bytes = std::min(kStagingBytes, from.bytes - done);
      copy(handle_of(from), staging_.handle(), {from.offset + done, 0, bytes});
      std::copy_n(staging_.mapped(), bytes, host + done);
    }
  }

  void compile(const Pipeline& pipeline) override { pipelines_.compile(pipeline); }
  [[nodiscard]] bool compiles_concurrently() const override { return true; }
  void record(const Command& command) override { recording().record(command); }

  std::unique_ptr<Stream> adopted_stream(void* commands) const override {
    return std::make_unique<Recording>(context_, pipelines_, static_cast<VkCommandBuffer>(commands));
  }

  void submit() override {
    if (!open_) return;
    unless_broken([&] { in_flight_.emplace_back(std::move(open_))->submit(); });
  }

  void wait() override {
    submit();
    retire(0);
  }

  double time(const std::function<void()>& work) override {
    const uint32_t bits = context_.physical.timestamp_bits;
    if (bits == 0) throw core::Error(ANYATTN_UNSUPPORTED, "this Vulkan device has no clock");
    const auto stamp = [&](uint32_t query) {
      api().vkCmdWriteTimestamp(recording().next_command(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, clock_.get(), query);
    };
    api().vkCmdResetQueryPool(recording().next_command(), clock_.get(), 0, 2);
    stamp(0);
    work();
    stamp(1);
    wait();
    std::array<uint64_t, 2> ticks{};
    check(api().vkGetQueryPoolResults(context_.device.get(), clock_.get(), 0, 2, sizeof ticks, ticks.data(),
                                      sizeof(uint64_t), VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
          "reading the clock");
    const uint64_t elapsed = (ticks[1] - ticks[0]) & (UINT64_MAX >> (64 - bits));
    return static_cast<double>(elapsed) * context_.physical.properties.limits.timestampPeriod * 1e-9;
  }

 private:
  // After a failure in submitting or running, nothing is known of what the buffers hold.
  void unless_broken(const std::function<void()>& work) {
    if (failure_) std::rethrow_exception(failure_);
    try {
      work();
    } catch (const core::Error&) {
      failure_ = std::current_exception();
      throw;
    }
  }

  // Takes back the batches that have run, and waits until at most `allowed` are left.
  void retire(size_t allowed) {
    unless_broken([&] {
      while (!in_flight_.empty() && in_flight_.front()->finish(in_flight_.size() > allowed)) {
        idle_.push_back(std::move(in_flight_.front()));
        in_flight_.pop_front();
      }
    });
  }

  Recording& recording() {
    if (open_) return open_->recording();
    retire(kMaxBatchesInFlight);
    if (idle_.empty()) idle_.push_back(std::make_unique<Batch>(context_, pipelines_));
    idle_.back()->begin();
    open_ = std::move(idle_.back());
    idle_.pop_back();
    return open_->recording();
  }

  void copy(VkBuffer from, VkBuffer to, const VkBufferCopy& region) {
    api().vkCmdCopyBuffer(recording().next_command(), from, to, 1, &region);
    recording().order_before(VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
    wait();
  }

  Context context_;
  Pipelines pipelines_{context_};
  Owned<VkQueryPool> clock_ =
      create(context_.device, api().vkCreateQueryPool, api().vkDestroyQueryPool,
             {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, .queryType = VK_QUERY_TYPE_TIMESTAMP, .queryCount = 2},
             "making a query pool");
  Buffer staging_{context_, kStagingBytes, Place::host};
  std::unique_ptr<Batch> open_;
  std::deque<std::unique_ptr<Batch>> in_flight_;
  std::vector<std::unique_ptr<Batch>> idle_;
  std::exception_ptr failure_;
};

}  // namespace

std::unique_ptr<Driver> open(Context context) { return std::make_unique<VulkanDriver>(std::move(context)); }

}  // namespace anyattn::drivers::vulkan
