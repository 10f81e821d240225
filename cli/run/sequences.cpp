#include "cli/run/sequences.hpp"

#include <algorithm>
#include <anyattn/attention.hpp>
#include <span>

#include "cli/failure.hpp"

namespace anyattn::cli {
namespace {

std::span<const int32_t> values_of(const View& view) {
  return {static_cast<const int32_t*>(view.data()), view.element_count()};
}

// The library has checked the offsets, but lets them start above 0. In a file, such numbers are most likely lengths.
int32_t longest_sequence(const Sources::Source* source, const View& view) {
  if (source == nullptr) return 0;
  const std::span<const int32_t> offsets = values_of(view);
  if (offsets.front() != 0) {
    refuse("{}: it begins with {}, but must be 0 and then the running sum of the lengths", source->entry.origin(),
           offsets.front());
  }
  int32_t longest = 0;
  for (size_t index = 1; index < offsets.size(); ++index) {
    longest = std::max(longest, offsets[index] - offsets[index - 1]);
  }
  return longest;
}

}  // namespace

void apply_sequence_tensors(const Sources& sources, Operands& on_host, Options& options) {
  if (const Sources::Source* q_offset = sources.find(Operand::q_offsets)) {
    if (options.q_offset) refuse("{}: --q-offset is given too", q_offset->entry.origin());
    if (on_host.q_offsets.element_count() == 1) {
      options.q_offset = values_of(on_host.q_offsets).front();
      on_host.q_offsets = {};
    }
  }
  check_indices(Pass::forward, options, on_host);
  options.max_seqlen_q = longest_sequence(sources.find(Operand::cu_seqlens_q), on_host.cu_seqlens_q);
  options.max_seqlen_k = longest_sequence(sources.find(Operand::cu_seqlens_k), on_host.cu_seqlens_k);
}

}  // namespace anyattn::cli
