#pragma once

#include <deque>
#include <functional>

#include "drivers/webgpu/pipelines.hpp"

namespace anyattn::drivers::webgpu {

// This class submits work, and proves that it ran. Over Metal, wgpu takes a command buffer that the system has aborted
// for one that has finished, and reports nothing.
//
// So submissions have serial numbers, and each ends its compute pass with a dispatch that advances a counter from the
// previous number to its own. The counter falls behind for good if a pass, or the queue's writes before it, did not
// run. The host reads it from a copy that follows the submission's other copies, and so vouches for those.
class Submissions {
 public:
  struct Pass {
    std::function<void(WGPUComputePassEncoder)> encode;  // It may be empty.
    const WGPUComputePassTimestampWrites* stamps = nullptr;
  };

  Submissions(const Context& context, Pipelines& pipelines);

  // Submits the queue's pending writes, then the pass, and then the copies.
  void submit(const Pass& pass, const std::function<void(WGPUCommandEncoder)>& encode_copies = {});
  // If any submission did not run to its end, the device is lost.
  void wait();

 private:
  void encode(WGPUCommandEncoder encoder, const Pass& pass) const;

  const Context& context_;
  const Pipelines& pipelines_;
  Owned<WGPUBuffer> serial_;
  Owned<WGPUBuffer> counter_;
  Owned<WGPUBuffer> counter_for_host_;
  uint32_t submitted_ = 0;
  std::deque<WGPUSubmissionIndex> in_flight_;
};

}  // namespace anyattn::drivers::webgpu
