// What a problem may ask of a kernel beyond plain attention. A kernel is refused a feature until it opts in.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

namespace anyattn::core {

enum class Feature : uint8_t {
  mask,
  bias,
  bias_gradient,
  softcap,
  alibi,
  sinks,
  dropout,
  packed,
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

class Features {
 public:
  constexpr Features() = default;
  constexpr Features(std::initializer_list<Feature> features) {
    for (const Feature feature : features) set(feature, true);
  }

  constexpr void set(Feature feature, bool wanted) { bits_ |= wanted ? bit(feature) : 0U; }
  [[nodiscard]] constexpr bool has(Feature feature) const { return (bits_ & bit(feature)) != 0; }
  [[nodiscard]] constexpr bool has_any(Features others) const { return (bits_ & others.bits_) != 0; }
  [[nodiscard]] constexpr bool empty() const { return bits_ == 0; }

  [[nodiscard]] constexpr Features without(Features others) const {
    Features rest;
    rest.bits_ = bits_ & ~others.bits_;
    return rest;
  }

  // "mask, softcap or dropout".
  [[nodiscard]] std::string names() const;

 private:
  static constexpr uint32_t bit(Feature feature) { return 1U << static_cast<uint32_t>(feature); }

  uint32_t bits_ = 0;
};

}  // namespace anyattn::core
