// A feature is something that a problem asks beyond plain attention. A kernel is refused a feature until it opts in.
#pragma once

#include <cstdint>

#include "core/enum_set.hpp"

namespace anyattn::core {

enum class Feature : uint8_t {
  mask,
  bias,
  bias_gradient,
  softcap,
  alibi,
  sinks,
  dropout,
  varlen,
  mixed_dtypes,
  value_dim,
  wide_heads,
  lse_gradient,
  deterministic,
  paged,
  batch_invariant,
};

// Head dims above this need Feature::wide_heads.
inline constexpr int kNarrowHeadDim = 256;

using Features = EnumSet<Feature>;

}  // namespace anyattn::core
