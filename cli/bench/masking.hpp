// Describes the masks that `anyattn bench` can time, and makes each form of them.
#pragma once

#include <anyattn/attention.hpp>
#include <cstdint>
#include <optional>

#include "testkit/array.hpp"

namespace anyattn::cli {

struct Workload;

enum class MaskForm : uint8_t { ranges, blocks, dense, bias };

const char* name_of(MaskForm form);

struct Masking {
  std::optional<int32_t> document;  // A query sees only the document at its position. Each has this many keys.
  std::optional<int32_t> prefix;    // Of its document it sees this many keys, and the others up to its position.
  MaskForm form = MaskForm::ranges;

  [[nodiscard]] bool any() const { return document || prefix; }
};

// Returns the one range of keys that the workload's masking leaves each row of a sequence, as 1 x 1 x rows x 2.
testkit::Array<int32_t> ranges_of(const Workload& workload, int64_t batch_index, const Options& options);

// Only the tensors of one form are present.
struct MaskTensors {
  Tensor key_ranges, block_mask, block_patterns, mask, bias;
};

// All heads share the mask, and so do sequences of one length.
MaskTensors mask_tensors(const Device& device, const Workload& workload, DType dtype, const Options& options);

}  // namespace anyattn::cli
