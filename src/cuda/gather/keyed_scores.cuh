// These scores' columns may be any keys, and their rows any heads, so each step looks its operands up one by one.
#pragma once

#include "cuda/tile/scores.cuh"

namespace anyattn::cuda::gather {

template <class T>
struct KeyedPatch {
  using Element = T;

  const Params& params;
  const Sequence& sequence;
  const QueryRow (&rows)[2];
  int own_key;  // Lane n has the key of column n, which is negative if there is none.

  // Calls visit(value, r, key).
  template <class Tile, class Visit>
  ANYATTN_DEVICE void each(Tile& tile, const Visit& visit) const {
#pragma unroll
    for (int c = 0; c < Tile::kLaneColumns; ++c) {
      const int key = __shfl_sync(kWholeWarp, own_key, lane_column() + column_step(c));
#pragma unroll
      for (int r = 0; r < 2; ++r) visit(tile(r, c), r, key);
    }
  }

  // Calls visit(value, element) with the elements of a mask or a bias.
  template <class Operand, class Tile, class Visit>
  ANYATTN_DEVICE void each_with(const Strided& tensor, Tile& tile, const Visit& visit) const {
    const auto row_of = [&](int r) {
      return &element<Operand>(tensor, sequence.batch_index, rows[r].head, min(rows[r].query, params.q_len - 1));
    };
    const Operand* const starts[2] = {row_of(0), row_of(1)};
    each(tile, [&](float& value, int r, int key) { visit(value, starts[r][max(key, 0) * tensor.column]); });
  }
};

// Applies the biases, ALiBi and the dense mask.
template <class T, class Tile>
ANYATTN_DEVICE void apply_operands(Tile& s, const KeyedPatch<T>& patch) {
  const Params& params = patch.params;
  const rules::Band& band = patch.sequence.band;
  if (params.bias.data != nullptr) {
    with_float_type(params.bias.dtype, [&]<class Bias>(Bias) {
      patch.template each_with<Bias>(params.bias, s, [](float& score, Bias bias) { score += as_float(bias); });
    });
  }
  if (params.relative_bias.middle != nullptr) {
    patch.each(s, [&](float& score, int r, int key) {
      const int distance = rules::relative_distance(params.relative_bias.radius, band.offset, patch.rows[r].query, key);
      score += relative_bias_at(params, patch.rows[r].head, distance);
    });
  }
  if (params.alibi_slopes.data != nullptr) {
    const auto slope_of = [&](int r) { return alibi_slope_of(params, patch.sequence.batch_index, patch.rows[r].head); };
    const float slopes[2] = {slope_of(0), slope_of(1)};
    patch.each(s, [&](float& score, int r, int key) {
      score += rules::alibi_bias(slopes[r], band.offset, patch.rows[r].query, key);
    });
  }
  if (params.mask.data != nullptr) {
    patch.template each_with<uint8_t>(params.mask, s, [](float& score, uint8_t visible) {
      if (visible == 0) score = -kInfinity;
    });
  }
}

// Applies the key ranges and the block mask.
template <class T, class Tile>
ANYATTN_DEVICE void hide_by_pieces(Tile& s, const KeyedPatch<T>& patch) {
  const Params& params = patch.params;
  if (params.key_ranges.count == 0 && params.block_mask.blocks.data == nullptr) return;
  ElementBits<Tile> visible{};
#pragma unroll 1
  for (int c = 0; c < Tile::kLaneColumns; ++c) {
    const int key = max(__shfl_sync(kWholeWarp, patch.own_key, lane_column() + column_step(c)), 0);
    const auto piece = [&](int r) {
      return piece_at(params, patch.sequence, patch.rows[r].head, patch.rows[r].query, key);
    };
    uint32_t bits[2];
    read_pieces<false>(params, patch.sequence.batch_index, {piece(0), piece(1)}, bits);
#pragma unroll
    for (int r = 0; r < 2; ++r) visible.set(r, c, (bits[r] >> key % MaskPiece::kKeys & 1U) != 0);
  }
  s.each([&](float& score, int r, int c) { score = visible(r, c) ? score : -kInfinity; });
}

template <class T, class Tile>
ANYATTN_DEVICE void hide_outside_band(Tile& s, const KeyedPatch<T>& patch) {
  const rules::Band& band = patch.sequence.band;
  const rules::Range seen[2] = {rules::keys_of_row(band, patch.rows[0].query),
                                rules::keys_of_row(band, patch.rows[1].query)};
  patch.each(s, [&](float& score, int r, int key) {
    if (!rules::contains(seen[r], key)) score = -kInfinity;
  });
}

template <class T, class Tile>
ANYATTN_DEVICE void apply_dropout(Tile& p, const KeyedPatch<T>& patch) {
  const Params& params = patch.params;
  if (__builtin_expect(params.dropout_threshold == 0, 1)) return;
  const auto stream_of = [&](int r) {
    return dropout_stream_of(params, patch.sequence.batch_index, patch.rows[r].head);
  };
  const rules::DropoutStream streams[2] = {stream_of(0), stream_of(1)};
  patch.each(p, [&](float& weight, int r, int key) {
    const bool kept = rules::dropout_keeps(rules::dropout_row_hash(streams[r], patch.rows[r].query),
                                           rules::dropout_key_hash(streams[r], key), params.dropout_threshold);
    weight = after_dropout(weight, kept, patch);
  });
}

}  // namespace anyattn::cuda::gather
