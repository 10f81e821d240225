// Draws the data of a case.
#include <cmath>
#include <numeric>

#include "testkit/case.hpp"
#include "testkit/key_lists.hpp"
#include "testkit/parallel.hpp"
#include "testkit/random.hpp"
#include "testkit/sparse_masks.hpp"

namespace anyattn::testkit {
namespace {

// Returns the keys on each side of two places where the row's visibility changes, and one beside a possible tile edge.
std::vector<int64_t> keys_to_plant(const Inputs& inputs, const Sequence& sequence, int64_t head, int64_t row,
                                   Random& random) {
  constexpr int64_t kSmallestTile = 16;
  std::vector<int64_t> changes;
  std::vector<int64_t> beside_edges;
  bool previous = false;
  for (int64_t key = 0; key < sequence.keys.length; ++key) {
    const bool visible = is_visible(inputs, sequence, head, row, key);
    if (key > 0 && visible != previous) changes.push_back(key);
    const bool at_edge = (key + 1) % kSmallestTile <= 1 || key + 1 == sequence.keys.length;
    if (visible && at_edge) beside_edges.push_back(key);
    previous = visible;
  }
  std::vector<int64_t> keys;
  if (!beside_edges.empty()) keys.push_back(beside_edges[random.bits() % beside_edges.size()]);
  const uint64_t first = random.bits() / 2;
  for (size_t taken = 0; taken < std::min<size_t>(changes.size(), 2); ++taken) {
    const int64_t change = changes[(first + taken) % changes.size()];
    keys.insert(keys.end(), {change - 1, change});
  }
  return keys;
}

// Moves `query` the least that gives it the wanted dot product with `key`.
void aim(std::span<float> query, std::span<const float> key, double wanted) {
  const double dot = std::inner_product(key.begin(), key.end(), query.begin(), 0.0);
  const double amount = (wanted - dot) / std::inner_product(key.begin(), key.end(), key.begin(), 0.0);
  for (size_t column = 0; column < key.size(); ++column) query[column] += static_cast<float>(amount * key[column]);
}

// No 16-bit tolerance notices one ordinary key among thousands, but it does notice one that holds much of its row.
void plant_keys(Inputs& inputs, uint64_t seed) {
  constexpr double kScore = 10;
  constexpr int kSweeps = 2;  // Aiming at one key disturbs the others a little.
  const int64_t heads = inputs.q.extents()[1];
  const auto width = static_cast<size_t>(inputs.q.extents()[3]);
  const std::vector<Sequence> sequences = sequences_of(inputs);
  parallel_for(std::ssize(sequences) * heads, [&](int64_t item) {
    const Sequence& sequence = sequences[item / heads];
    const int64_t head = item % heads;
    const int64_t kv_head = head / (heads / inputs.k.extents()[1]);
    Random random(seed + item);
    for (int64_t row = 0; row < sequence.queries.length; ++row) {
      const std::vector<int64_t> keys = keys_to_plant(inputs, sequence, head, row, random);
      for (size_t turn = 0; turn < kSweeps * keys.size(); ++turn) {
        aim({&inputs.q[sequence.queries.index(head, row)], width},
            {&inputs.k[sequence.keys.index(kv_head, keys[turn % keys.size()])], width}, kScore / scale_of(inputs));
      }
    }
  });
}

// Fewer columns cannot aim at five keys at once, and a small scale would need queries beyond f16.
bool can_plant(const Inputs& inputs) { return inputs.q.extents()[3] >= 16 && std::abs(scale_of(inputs)) > 0.01; }

void add_score_operands(Inputs& inputs, const Case& spec, Random& random) {
  if (spec.mask) {
    inputs.mask = Array<float>(spec.pair_extents(spec.mask->axes));
    inputs.mask.generate(
        [&](const Index& pair) { return spec.mask->shows ? spec.mask->shows(pair) : random.chance(0.7); });
  }
  if (spec.bias) {
    inputs.bias = normal_array(spec.pair_extents(spec.bias->axes), DType::f32, random.bits());
    if (spec.bias->value_at) inputs.bias.generate(spec.bias->value_at);
  }
  if (spec.ranges) inputs.key_ranges = draw_key_ranges(*spec.ranges, spec.range_extents(*spec.ranges), inputs, random);
  if (spec.block_mask) draw_block_mask(*spec.block_mask, spec.block_extents(*spec.block_mask), inputs, random);
  if (const auto& relative = spec.relative) {
    inputs.relative_bias = normal_array(spec.relative_extents(*relative), DType::f32, random.bits());
    const auto given = [&](const Index& at) { return relative->value_at(at[1], at[3] - relative->radius); };
    if (relative->value_at) inputs.relative_bias.generate(given);
  }
  if (spec.alibi != 0) {
    inputs.alibi_slopes = Array<float>(spec.pair_extents(spec.alibi));
    inputs.alibi_slopes.generate([&](const Index&) { return std::exp2(-2 - 5 * random.unit()); });
  }
  if (spec.sinks) {
    // A sink lies near a typical lse, so that it takes a good part of its rows' probability.
    inputs.sinks = Array<float>(spec.pair_extents(kHeads));
    inputs.sinks.generate([&](const Index&) { return (spec.planted ? 8 : 2) + 4 * random.unit(); });
  }
}

// Gives `array` the values that its storage forces on it.
void follow_storage(Array<float>& array, const Storage& storage, const Inputs& inputs) {
  if (!array || (storage.alias.empty() && storage.repeated == 0)) return;
  const Array<float>& aliased = storage.alias == "q" ? inputs.q : inputs.k;
  const Array<float>& source = storage.alias.empty() ? array : aliased;
  array.generate([&](Index index) {
    for (size_t axis = 0; axis < index.size(); ++axis) {
      if (has_axis(storage.repeated, axis)) index[axis] = 0;
    }
    return source[index];
  });
}

// Gives the same keys and values to the sequences that list the same page.
void follow_paging(Array<float>& array, const Paging& paging) {
  array.generate([&](Index index) {
    if (index[2] / paging.size < paging.shared) index[0] = 0;
    return array[index];
  });
}

// Divides an e4m3 operand by its scales, so that it means what was drawn. A scale of 0 leaves it as it is.
void take_out_scales(Inputs& inputs, const ScaledOperand& operand) {
  if (inputs.options.*operand.number == 0 && !(inputs.*operand.scales)) return;
  Array<float>& values = inputs.*operand.values;
  const auto [batch, heads, rows, columns] = values.extents();
  for (const Sequence& sequence : sequences_of(inputs)) {
    const Span& span = operand.values == &Inputs::q ? sequence.queries : sequence.keys;
    for (int64_t head = 0; head < heads && span.length > 0; ++head) {
      const double scale = operand.scale(inputs, sequence.number, head / (heads / inputs.k.extents()[1]));
      if (scale == 0) continue;
      for (float& value : std::span(&values[span.index(head, 0)], span.length * columns))
        value = static_cast<float>(value / scale);
    }
  }
}

}  // namespace

void add_scales(Inputs& inputs, const Case& spec) {
  Random random(~spec.data_seed());
  for (const ScaledOperand& operand : kScaledOperands) {
    if (spec.scale_axes(operand) == 0) continue;
    Array<float>& scales = inputs.*operand.scales = Array<float>(spec.scale_extents(spec.scale_axes(operand)));
    scales.generate([&](const Index&) { return std::exp2(-6.5 + 5 * random.unit()); });
  }
}

Inputs inputs_of(const Case& spec) {
  Random random(spec.data_seed());
  const auto normal = [&](const Index& extents) { return normal_array(extents, DType::f32, random.bits()); };
  Inputs inputs;
  // Products in f32 may still be stored in 16 bits.
  inputs.dtype = spec.compute_dtype() == DType::f32 ? spec.out_dtype() : spec.compute_dtype();
  inputs.fp8_products = spec.e4m3_q;
  inputs.options = spec.options;
  inputs.lengths = spec.lengths;
  inputs.q = normal(spec.query_extents(spec.sizes.head_dim));
  inputs.k = normal(spec.key_extents(spec.sizes.head_dim));
  inputs.v = normal(spec.key_extents(spec.sizes.value_dim));
  if (spec.has_backward()) inputs.d_out = normal(spec.query_extents(spec.sizes.value_dim));
  if (spec.d_lse) inputs.d_lse = normal(spec.query_extents(1));
  add_score_operands(inputs, spec, random);
  add_scales(inputs, spec);
  if (spec.top_k) inputs.key_indices = draw_key_lists(*spec.top_k, inputs, random);
  if (spec.edit) spec.edit(inputs);
  const auto share_pages = [&] {
    if (!spec.paging || spec.paging->shared == 0) return;
    for (Array<float>* array : {&inputs.k, &inputs.v}) follow_paging(*array, *spec.paging);
  };
  share_pages();
  if (spec.planted && can_plant(inputs)) plant_keys(inputs, random.bits());
  for (const ScaledOperand& operand : kScaledOperands) take_out_scales(inputs, operand);
  share_pages();  // The sequences' scales may differ.

  const auto finish = [&](const char* name, Array<float>& array, const Encoding& encoding) {
    follow_storage(array, spec.storage_for(name), inputs);
    round_to(encoding, array.values());
  };
  // A kernel may round an f32 q to the compute type.
  finish("q", inputs.q, spec.q_dtype() == DType::f32 ? spec.compute_dtype() : spec.q_dtype());
  finish("k", inputs.k, spec.k_encoding());
  finish("v", inputs.v, spec.v_encoding());
  finish("d_out", inputs.d_out, spec.dtype);
  finish("d_lse", inputs.d_lse, DType::f32);
  finish("mask", inputs.mask, DType::f32);
  finish("bias", inputs.bias, spec.bias_dtype());
  finish("relative_bias", inputs.relative_bias, DType::f32);
  return inputs;
}

}  // namespace anyattn::testkit
