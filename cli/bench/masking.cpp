#include "cli/bench/masking.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>
#include <map>
#include <span>
#include <vector>

#include "cli/bench/workloads.hpp"

namespace anyattn::cli {
namespace {

using Bounds = testkit::Array<int32_t>;

constexpr int64_t kBlock = ANYATTN_MASK_BLOCK;
using BlockPattern = std::array<uint32_t, kBlock * 2>;

// Rows past the last repeat it, so that they make no block partial.
BlockPattern pattern_of(const Bounds& bounds, int64_t sequence, int64_t first_row, int64_t first_key) {
  const auto bits_below = [&](int64_t key) {
    const int64_t count = std::max<int64_t>(key - first_key, 0);
    return count >= kBlock ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
  };
  BlockPattern pattern;
  for (int64_t row = 0; row < kBlock; ++row) {
    const std::span range(&bounds[{sequence, 0, std::min(first_row + row, bounds.extents()[2] - 1), 0}], 2);
    const uint64_t bits = bits_below(range[1]) & ~bits_below(range[0]);
    pattern[2 * row] = static_cast<uint32_t>(bits);
    pattern[2 * row + 1] = static_cast<uint32_t>(bits >> 32U);
  }
  return pattern;
}

MaskTensors as_blocks(const Device& device, const Bounds& bounds, int64_t keys) {
  const auto blocks = [](int64_t length) { return (length + kBlock - 1) / kBlock; };
  BlockPattern full;
  full.fill(~0U);
  std::map<BlockPattern, int32_t> entry_of{{BlockPattern{}, ANYATTN_BLOCK_HIDDEN}, {full, ANYATTN_BLOCK_VISIBLE}};
  std::vector<BlockPattern> patterns;
  testkit::Array<int32_t> entries({bounds.extents()[0], 1, blocks(bounds.extents()[2]), blocks(keys)});
  entries.generate([&](const testkit::Index& at) {
    const auto [found, is_new] = entry_of.try_emplace(pattern_of(bounds, at[0], at[2] * kBlock, at[3] * kBlock),
                                                      static_cast<int32_t>(patterns.size()));
    if (is_new) patterns.push_back(found->first);
    return found->second;
  });
  MaskTensors tensors;
  tensors.block_mask =
      Tensor::from_host(device, entries.values(), {entries.extents().begin(), entries.extents().end()});
  if (patterns.empty()) return tensors;
  tensors.block_patterns =
      Tensor::from_bytes(device, std::as_bytes(std::span(patterns)), {std::ssize(patterns), kBlock, 2}, DType::i32);
  return tensors;
}

// `hidden` and `visible` each hold a whole row of such elements.
Tensor as_dense(const Device& device, const Bounds& bounds, DType dtype, const std::vector<std::byte>& hidden,
                const std::vector<std::byte>& visible) {
  const auto width = static_cast<int64_t>(size_of(dtype));
  const int64_t keys = std::ssize(hidden) / width;
  const Tensor tensor(device, {bounds.extents()[0], 1, bounds.extents()[2], keys}, dtype);
  constexpr size_t kUploadBytes = size_t{1} << 24;
  std::vector<std::byte> rows;
  const int64_t count = testkit::row_count(bounds.extents());
  for (int64_t row = 0; row < count; ++row) {
    const auto byte_of = [&](int64_t bound) {
      return width * std::min<int64_t>(bounds.values()[2 * row + bound], keys);
    };
    const auto start = rows.insert(rows.end(), hidden.begin(), hidden.end());
    std::copy_n(visible.begin(), byte_of(1) - byte_of(0), start + byte_of(0));
    if (rows.size() < kUploadBytes && row + 1 < count) continue;
    tensor.buffer().upload(rows.data(), rows.size(), (row + 1) * hidden.size() - rows.size());
    rows.clear();
  }
  return tensor;
}

}  // namespace

const char* name_of(MaskForm form) {
  return std::array{"ranges", "blocks", "dense", "bias"}[static_cast<size_t>(form)];
}

Bounds ranges_of(const Workload& workload, int64_t batch_index, const Options& options) {
  constexpr int64_t kEndless = std::numeric_limits<int32_t>::max();
  const Masking& masking = workload.masking;
  const int64_t rows = workload.queries_of(batch_index);
  const int64_t offset = options.q_offset ? *options.q_offset : workload.keys_of(batch_index) - rows;
  const int64_t length = masking.document.value_or(kEndless);
  Bounds bounds({1, 1, rows, 2});
  bounds.generate([&](const testkit::Index& at) {
    const int64_t position = at[2] + offset;
    const int64_t first = std::max<int64_t>(position, 0) / length * length;
    const int64_t seen = std::min(length, std::max<int64_t>(masking.prefix.value_or(kEndless), position + 1 - first));
    return std::min(at[3] == 0 ? first : first + seen, kEndless);
  });
  return bounds;
}

MaskTensors mask_tensors(const Device& device, const Workload& workload, DType dtype, const Options& options) {
  MaskTensors tensors;
  if (!workload.masking.any()) return tensors;
  const int64_t sequences = workload.kv_lengths.empty() ? 1 : workload.sizes.batch;
  Bounds bounds({sequences, 1, workload.sizes.q_len, 2});
  for (int64_t sequence = 0; sequence < sequences; ++sequence)
    std::ranges::copy(ranges_of(workload, sequence, options).values(), &bounds[{sequence, 0, 0, 0}]);

  const int64_t page = workload.page_size.value_or(1);
  const int64_t longest = workload.page_size ? std::ranges::max(workload.kv_lengths) : workload.sizes.kv_len;
  const int64_t keys = (longest + page - 1) / page * page;
  const auto flags = [&](bool value) { return std::vector(keys, static_cast<std::byte>(value)); };
  const auto floats = [&](float value) { return testkit::encoded(dtype, std::vector(keys, value)); };
  switch (workload.masking.form) {
    case MaskForm::ranges:
      tensors.key_ranges = Tensor::from_host(device, bounds.values(), {sequences, 1, workload.sizes.q_len, 2});
      break;
    case MaskForm::blocks: return as_blocks(device, bounds, keys);
    case MaskForm::dense: tensors.mask = as_dense(device, bounds, DType::boolean, flags(false), flags(true)); break;
    case MaskForm::bias:
      tensors.bias = as_dense(device, bounds, dtype, floats(-std::numeric_limits<float>::infinity()), floats(0));
      break;
  }
  return tensors;
}

}  // namespace anyattn::cli
