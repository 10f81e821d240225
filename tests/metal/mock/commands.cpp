// This mocks queues, command buffers and encoders. Work runs as late as Metal allows, so that a missing wait shows.
#include <array>
#include <chrono>
#include <deque>
#include <functional>
#include <vector>

#include "tests/metal/mock/control.hpp"
#include "tests/metal/mock/device.hpp"
#include "tests/metal/mock/pipelines.hpp"
#include "tests/metal/mock/threads.hpp"
#include "tests/metal/msl/runtime.h"

namespace anyattn::mock {
namespace {

constexpr size_t kMostUnfinished = 64;
constexpr size_t kMostInlineBytes = 4096;
constexpr size_t kConcurrent = 1;
constexpr long kPageFault = 3;

enum class Status : size_t { open = 0, committed = 2, completed = 4, error = 5 };  // NOLINT(performance-enum-size)

struct Argument {
  Strong buffer;
  size_t offset = 0;
  std::vector<std::byte> bytes;
};

struct Dispatch {
  Strong state;
  std::array<Argument, msl::kBuffers> arguments;
  size_t groups = 0;
  size_t threads = 0;
  std::function<void()> on_host;  // If it is set, it stands for the kernel.
};

struct Queue final : Resource {
  using Resource::Resource;
  std::deque<Strong> unfinished;
};

struct CommandBuffer final : Resource {
  explicit CommandBuffer(Object* maker) : Resource(maker->as<Queue>().device.get()), queue(retained(maker)) {}

  Strong queue;
  Status status = Status::open;
  bool is_encoding = false;
  std::vector<Dispatch> dispatches;
  long error_code = 0;
  std::string error;
  double start = 0;
  double end = 0;
};

struct Encoder final : Resource {
  Encoder(Object* maker, size_t dispatch_type)
      : Resource(maker->as<CommandBuffer>().device.get()), commands(retained(maker)), type(dispatch_type) {
    auto& parent = commands->as<CommandBuffer>();
    require(parent.status == Status::open && !parent.is_encoding, "a command buffer is committed, or has an encoder");
    parent.is_encoding = true;
  }

  ~Encoder() override { require(commands == nullptr, "an encoder was released without endEncoding"); }

  Strong commands;  // The encoder holds this until it ends.
  size_t type;
  Dispatch next;
  size_t since_barrier = 0;
};

Encoder& open_encoder(Object* self) {
  require(self->as<Encoder>().commands != nullptr, "an encoder was used after endEncoding");
  return self->as<Encoder>();
}

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

std::string run(Dispatch& dispatch) {
  if (dispatch.on_host) {
    dispatch.on_host();
    return "";
  }
  std::array<void*, msl::kBuffers> addresses{};
  for (size_t index = 0; index < addresses.size(); ++index) {
    Argument& argument = dispatch.arguments[index];
    addresses[index] =
        argument.buffer ? argument.buffer->as<Buffer>().contents() + argument.offset : argument.bytes.data();
  }
  return run_groups(dispatch.state->as<PipelineState>().kernel(), addresses.data(), dispatch.groups, dispatch.threads);
}

void run_oldest(Queue& queue) {
  const Strong oldest = queue.unfinished.front();
  queue.unfinished.pop_front();
  auto& commands = oldest->as<CommandBuffer>();
  commands.start = now();
  commands.error_code = conditions.command_error;
  commands.error = "a planted error";
  for (Dispatch& dispatch : commands.dispatches) {
    if (commands.error_code != 0) break;
    commands.error = run(dispatch);
    if (!commands.error.empty()) commands.error_code = kPageFault;
  }
  commands.dispatches.clear();
  commands.end = now();
  commands.status = commands.error_code == 0 ? Status::completed : Status::error;
}

// A concurrent encoder's dispatches run backwards between barriers.
void dispatch(Encoder& encoder, Size groups, Size threads) {
  require(groups.width > 0 && threads.width > 0, "a dispatch is empty");
  require(groups.height * groups.depth * threads.height * threads.depth == 1, "the mock's grids have one axis");
  require(encoder.next.state && threads.width <= encoder.next.state->as<PipelineState>().most_threads,
          "a dispatch has no pipeline, or more threads than its maxTotalThreadsPerThreadgroup");
  encoder.next.groups = groups.width;
  encoder.next.threads = threads.width;
  std::vector<Dispatch>& all = encoder.commands->as<CommandBuffer>().dispatches;
  all.insert(all.end() - static_cast<ptrdiff_t>(encoder.since_barrier), encoder.next);
  if (encoder.type == kConcurrent) ++encoder.since_barrier;
}

void define_command_buffers() {
  define("newCommandQueue", [](Object* self, Selector*) { return make<Queue>(self); });
  define("commandBuffer", [](Object* self, Selector*) {
    if (self->as<Queue>().unfinished.size() == kMostUnfinished) run_oldest(self->as<Queue>());
    return autoreleased(make<CommandBuffer>(self));
  });
  define("commit", [](Object* self, Selector*) {
    auto& commands = self->as<CommandBuffer>();
    require(commands.status == Status::open && !commands.is_encoding, "a commit came twice, or before endEncoding");
    commands.status = Status::committed;
    commands.queue->as<Queue>().unfinished.push_back(retained(self));
  });
  define("waitUntilCompleted", [](Object* self, Selector*) {
    const auto& commands = self->as<CommandBuffer>();
    require(commands.status != Status::open, "a wait for a command buffer that is not committed would never end");
    while (commands.status == Status::committed) run_oldest(commands.queue->as<Queue>());
  });
  define("commandQueue", [](Object* self, Selector*) { return self->as<CommandBuffer>().queue.get(); });
  define("status", [](Object* self, Selector*) { return self->as<CommandBuffer>().status; });
  define("error", [](Object* self, Selector*) {
    const auto& commands = self->as<CommandBuffer>();
    return commands.status == Status::error ? autoreleased(new_error(commands.error_code, commands.error)) : nullptr;
  });
  define("GPUStartTime", [](Object* self, Selector*) { return self->as<CommandBuffer>().start; });
  define("GPUEndTime", [](Object* self, Selector*) { return self->as<CommandBuffer>().end; });
}

void define_encoders() {
  define("computeCommandEncoder", [](Object* self, Selector*) { return autoreleased(make<Encoder>(self, 0)); });
  define("computeCommandEncoderWithDispatchType:",
         [](Object* self, Selector*, size_t type) { return autoreleased(make<Encoder>(self, type)); });
  define("dispatchType", [](Object* self, Selector*) { return self->as<Encoder>().type; });
  define("memoryBarrierWithScope:", [](Object* self, Selector*) { open_encoder(self).since_barrier = 0; });
  define("setComputePipelineState:",
         [](Object* self, Selector*, Object* state) { open_encoder(self).next.state = retained(state); });
  define("setBuffer:offset:atIndex:", [](Object* self, Selector*, Object* buffer, size_t offset, size_t index) {
    require(offset % 16 == 0 && offset < buffer->as<Buffer>().length, "an offset is misaligned, or outside its buffer");
    require(buffer->as<Buffer>().device == self->as<Encoder>().device, "a buffer belongs to another device");
    open_encoder(self).next.arguments.at(index) = {retained(buffer), offset, {}};
  });
  define("setBytes:length:atIndex:", [](Object* self, Selector*, const std::byte* bytes, size_t length, size_t index) {
    require(length < kMostInlineBytes, "setBytes takes less than 4 KB");
    open_encoder(self).next.arguments.at(index) = {nullptr, 0, {bytes, bytes + length}};
  });
  define("dispatchThreadgroups:threadsPerThreadgroup:",
         [](Object* self, Selector*, Size groups, Size threads) { dispatch(open_encoder(self), groups, threads); });
  define("endEncoding", [](Object* self, Selector*) {
    std::exchange(open_encoder(self).commands, nullptr)->as<CommandBuffer>().is_encoding = false;
  });
}

const bool kHasCommands = (define_command_buffers(), define_encoders(), true);

}  // namespace

void encode_on_host(Object* encoder, std::function<void()> work) {
  open_encoder(encoder).commands->as<CommandBuffer>().dispatches.emplace_back().on_host = std::move(work);
}

}  // namespace anyattn::mock
