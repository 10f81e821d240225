#include "testkit/reference.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "testkit/parallel.hpp"
#include "testkit/reference/row_block.hpp"

namespace anyattn::testkit {
namespace {

constexpr int64_t kBlockRows = 64;
constexpr int64_t kTileKeys = 64;

// Returns up to `wanted` of the numbers below `count`, evenly spread, with the last among them.
std::vector<int64_t> spread(int64_t count, int64_t wanted) {
  std::vector<int64_t> numbers(std::min(count, wanted));
  const int64_t gaps = std::ssize(numbers) - 1;
  for (int64_t index = 0; index <= gaps; ++index) numbers[index] = gaps == 0 ? count - 1 : index * (count - 1) / gaps;
  return numbers;
}

std::vector<int64_t> keys_of_tile(int64_t first, const Span& keys) {
  std::vector<int64_t> numbers(std::min(kTileKeys, keys.capacity - first));
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

Expected unfilled(Index extents, int64_t columns) {
  extents[3] = 1;
  Expected result{extents, Array<std::vector<Estimate>>(extents)};
  result.extents[3] = columns;
  return result;
}

Expected unfilled(const Index& extents) { return unfilled(extents, extents[3]); }

// Fills the rows of a varlen batch that lie outside every sequence, which no group writes.
void fill_unwritten(Expected& result, double value) {
  for (std::vector<Estimate>& row : result.rows.values()) {
    if (row.empty()) row.assign(result.extents[3], {value, 0});
  }
}

Expected finished(const Array<Total>& totals, DType dtype) {
  if (!totals) return {};
  Expected result = unfilled(totals.extents());
  const Total* next = totals.values().data();
  for (std::vector<Estimate>& row : result.rows.values()) {
    for (int64_t column = 0; column < result.extents[3]; ++column, ++next) {
      const double allowance = next->rounding_errors.bound() + next->inherited_errors.bound() + underflow_error(dtype);
      row.push_back({next->value, allowance});
    }
  }
  return result;
}

// The keys take q's scale as well as their own.
void load_keys(Group& group, Pass pass) {
  const Span& keys = group.sequence.keys;
  const auto scale = [&](const ScaledOperand& of) {
    return of.scale(group.inputs, group.sequence.number, group.kv_head);
  };
  for (int64_t first = 0; first < (pass == Pass::forward ? keys.length : keys.capacity); first += kTileKeys) {
    const std::vector<int64_t> numbers = keys_of_tile(first, keys);
    KeyTile& tile = group.tiles.emplace_back();
    tile.first = first;
    const auto scaled = [&](const Array<float>& array, double factor) {
      Matrix matrix = gathered(array, keys, group.kv_head, numbers);
      matrix.multiply(factor);
      return Factor(std::move(matrix));
    };
    tile.k = scaled(group.inputs.k, scale(kScaledQ) * scale(kScaledK));
    tile.v = scaled(group.inputs.v, scale(kScaledV));
    tile.k_transposed = tile.k.plain.transposed();
    group.longest_key = std::max(group.longest_key, std::ranges::max(tile.k.plain.row_norms()));
    if (pass == Pass::forward) continue;
    tile.v_transposed = tile.v.plain.transposed();
    tile.v_norms = tile.v.plain.row_norms();
    if (!group.has_key_gradients) continue;
    tile.dk = BoundedSum(std::ssize(numbers), tile.k.plain.columns());
    tile.dv = BoundedSum(std::ssize(numbers), tile.v.plain.columns());
  }
}

void store_key_gradients(const Group& group, Reference& results) {
  const Span& keys = group.sequence.keys;
  const double scale = scale_of(group.inputs);
  const double underflow = underflow_error(group.inputs.dtype);
  for (const KeyTile& tile : group.tiles) {
    const std::vector<int64_t> numbers = keys_of_tile(tile.first, keys);
    store(results.dk, keys, group.kv_head, numbers, tile.dk, scale, (std::abs(scale) + 1) * underflow);
    store(results.dv, keys, group.kv_head, numbers, tile.dv, 1, underflow);
  }
}

void compute_group(Group& group, std::span<const int64_t> rows, Reference& results, Totals& totals) {
  const int64_t heads = group.inputs.q.extents()[1] / group.inputs.k.extents()[1];
  const int64_t blocks = (std::ssize(rows) + kBlockRows - 1) / kBlockRows;
  parallel_for(heads * blocks, [&](int64_t item) {
    const int64_t first = item % blocks * kBlockRows;
    compute_rows(group, group.kv_head * heads + item / blocks,
                 rows.subspan(first, std::min(kBlockRows, std::ssize(rows) - first)), results, totals);
  });
  if (group.has_key_gradients) store_key_gradients(group, results);
}

constexpr Estimate kNan{std::numeric_limits<double>::quiet_NaN(), 0};

// Makes NaN the rows of a result that `owns` picks by their index.
template <class Owns>
void spoil(Expected& result, const Owns& owns) {
  for (int64_t number = 0; result && number < row_count(result.rows.extents()); ++number) {
    const Index at = row_start(result.rows.extents(), number);
    if (owns(at)) result.rows[at].assign(result.extents[3], kNan);
  }
}

// A GPU answers a bad sequence with NaN in all that the sequence owns or adds to.
void spoil(Reference& results, const Sequence& sequence, bool is_whole_call) {
  const auto rows_of = [&](const Span& span) {
    return [&](const Index& at) {
      return is_whole_call || (at[0] == span.batch_index && at[2] >= span.first && at[2] < span.first + span.capacity);
    };
  };
  for (Expected* result : {&results.out, &results.lse, &results.dq}) spoil(*result, rows_of(sequence.queries));
  for (Expected* result : {&results.dk, &results.dv}) spoil(*result, rows_of(sequence.keys));
  spoil(results.dbias, [&](const Index& at) { return results.dbias.extents[0] == 1 || at[0] == sequence.number; });
  for (Expected* result : {&results.dsinks, &results.d_relative_bias})
    spoil(*result, [](const Index&) { return true; });
}

}  // namespace

Reference reference(const Inputs& inputs, Pass pass, const Sample& sample) {
  const bool backward = pass == Pass::backward;
  Reference results;
  Totals totals;
  results.out = unfilled(inputs.q.extents(), inputs.v.extents()[3]);
  results.lse = unfilled(inputs.q.extents(), 1);
  if (backward) {
    results.dq = unfilled(inputs.q.extents());
    results.dk = unfilled(inputs.k.extents());
    results.dv = unfilled(inputs.v.extents());
    if (inputs.bias && sample.is_whole()) totals.dbias = Array<Total>(inputs.bias.extents());
    if (inputs.sinks && sample.is_whole()) totals.dsinks = Array<Total>(inputs.sinks.extents());
    if (inputs.relative_bias && sample.is_whole())
      totals.d_relative_bias = Array<Total>(inputs.relative_bias.extents());
  }

  const std::vector<Sequence> sequences = sequences_of(inputs);
  const int64_t kv_heads = inputs.k.extents()[1];
  const std::vector<int64_t> groups = spread(std::ssize(sequences) * kv_heads, sample.groups);
  parallel_for(std::ssize(groups), [&](int64_t item) {
    const Sequence& sequence = sequences[groups[item] / kv_heads];
    if (sequence.is_bad) return;
    Group group{inputs, sequence, groups[item] % kv_heads, backward && sample.rows >= sequence.queries.capacity, {}, 0};
    load_keys(group, pass);
    compute_group(group, spread(sequence.queries.capacity, sample.rows), results, totals);
  });

  if (sample.is_whole()) {
    fill_unwritten(results.lse, -std::numeric_limits<double>::infinity());
    for (Expected* result : {&results.out, &results.dq, &results.dk, &results.dv}) fill_unwritten(*result, 0);
  }
  results.dbias = finished(totals.dbias, inputs.dtype);
  results.dsinks = finished(totals.dsinks, inputs.dtype);
  results.d_relative_bias = finished(totals.d_relative_bias, inputs.dtype);
  for (const Sequence& sequence : sequences) {
    if (sequence.is_bad) spoil(results, sequence, has_bad_offsets(inputs));
  }
  return results;
}

}  // namespace anyattn::testkit
