#include "drivers/webgpu/transfers.hpp"

#include <algorithm>

#include "core/rounding.hpp"

namespace anyattn::drivers::webgpu {
namespace {

constexpr uint64_t kStagingBytes = 8 << 20;
constexpr uint64_t kWordBytes = 4;

}  // namespace

void Transfers::upload(const Binding& to, const std::byte* host) {
  for (uint64_t done = 0; done < to.bytes;) {
    const uint64_t offset = to.offset + done;
    const uint64_t skipped = offset % kWordBytes;
    uint64_t bytes = std::min(kStagingBytes, to.bytes - done);
    if (skipped == 0 && bytes >= kWordBytes) {
      bytes -= bytes % kWordBytes;
      context_.write(handle_of(*to.memory), offset, {host + done, bytes});
    } else {
      bytes = std::min(bytes, kWordBytes - skipped);
      std::array<std::byte, kWordBytes> word{};
      download({to.memory, offset - skipped, kWordBytes}, word.data());
      std::copy_n(host + done, bytes, word.begin() + skipped);
      context_.write(handle_of(*to.memory), offset - skipped, word);
    }
    submissions_.submit({});
    submissions_.wait();
    done += bytes;
  }
}

void Transfers::download(const Binding& from, std::byte* host) {
  if (!staging_) staging_ = context_.create_buffer(kStagingBytes, WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst);
  for (uint64_t done = 0; done < from.bytes;) {
    const uint64_t offset = from.offset + done;
    const uint64_t skipped = offset % kWordBytes;
    const uint64_t bytes = std::min(kStagingBytes - skipped, from.bytes - done);
    const uint64_t whole = round_up(skipped + bytes, kWordBytes);
    submissions_.submit({}, [&](WGPUCommandEncoder encoder) {
      context_.api.wgpuCommandEncoderCopyBufferToBuffer(encoder, handle_of(*from.memory), offset - skipped,
                                                        staging_.get(), 0, whole);
    });
    submissions_.wait();
    context_.read(staging_.get(), whole,
                  [&](const std::byte* mapped) { std::copy_n(mapped + skipped, bytes, host + done); });
    done += bytes;
  }
}

}  // namespace anyattn::drivers::webgpu
