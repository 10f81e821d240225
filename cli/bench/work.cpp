#include "cli/bench/work.hpp"

#include <algorithm>
#include <cstdint>

namespace anyattn::cli {
namespace {

// Padding hides the keys from `unpadded` on, and moves no query's position.
Work work_of_sequence(Pass pass, const Workload& workload, int64_t batch_index, DType dtype, const Options& options) {
  Sizes sizes = workload.sizes;
  sizes.q_len = workload.queries_of(batch_index);
  sizes.kv_len = workload.keys_of(batch_index);
  if (sizes.q_len == 0) return {};
  const int64_t unpadded = std::min(sizes.kv_len, workload.unpadded_keys_of(batch_index));
  const testkit::Array<int32_t> ranges = ranges_of(workload, batch_index, options);
  const int64_t offset = options.q_offset ? *options.q_offset : sizes.kv_len - sizes.q_len;
  const std::optional<int32_t> left = options.window.left;
  const std::optional<int32_t> right = options.causal ? 0 : options.window.right;
  const auto clamped = [&](int64_t row, int64_t key) {
    const int64_t in_range = std::clamp<int64_t>(key, ranges[{0, 0, row, 0}], ranges[{0, 0, row, 1}]);
    return static_cast<double>(std::min(in_range, unpadded));
  };
  const auto first_key = [&](int64_t row) { return clamped(row, left ? row + offset - *left : 0); };
  const auto end_key = [&](int64_t row) { return clamped(row, right ? row + offset + *right + 1 : sizes.kv_len); };

  const auto most_in_a_row = static_cast<double>(workload.top_k ? *workload.top_k : sizes.kv_len);
  double pairs = 0;
  for (int64_t row = 0; row < sizes.q_len; ++row) pairs += std::min(end_key(row) - first_key(row), most_in_a_row);
  const double keys = std::min(end_key(sizes.q_len - 1) - first_key(0), pairs);
  pairs *= static_cast<double>(sizes.heads);
  const auto row_bytes = [&](const std::optional<Encoding>& format, int64_t dim) {
    return static_cast<double>(format.value_or(dtype).bytes_of(dim));
  };
  const Formats& formats = workload.formats;
  const double query_bytes = row_bytes(formats.q, sizes.head_dim) + row_bytes(std::nullopt, sizes.value_dim);
  const double key_bytes =
      row_bytes(formats.k, sizes.head_dim) + (workload.is_latent ? 0 : row_bytes(formats.v, sizes.value_dim));
  const double bytes = sizes.heads * sizes.q_len * query_bytes + sizes.kv_heads * keys * key_bytes;

  // Forward has the GEMMs S = Q Kᵀ and O = P V. Backward repeats the first and adds those for dP, dV, dQ and dK.
  if (pass == Pass::forward) return {.flops = 2 * pairs * (sizes.head_dim + sizes.value_dim), .bytes = bytes};
  return {.flops = 2 * pairs * (3 * sizes.head_dim + 2 * sizes.value_dim), .bytes = 2 * bytes};
}

}  // namespace

Work work_of(Pass pass, const Workload& workload, DType dtype, const Options& options) {
  Work total{};
  for (int64_t batch_index = 0; batch_index < workload.sizes.batch; ++batch_index) {
    const Work work = work_of_sequence(pass, workload, batch_index, dtype, options);
    total = {.flops = total.flops + work.flops, .bytes = total.bytes + work.bytes};
  }
  return total;
}

}  // namespace anyattn::cli
