#pragma once

#include <cstdint>
#include <initializer_list>

namespace anyattn::core {

// The enum may have at most 32 values.
template <class Enum>
class EnumSet {
 public:
  constexpr EnumSet() = default;
  constexpr EnumSet(std::initializer_list<Enum> values) {
    for (const Enum value : values) bits_ |= 1U << static_cast<uint32_t>(value);
  }

  constexpr void add(EnumSet others) { bits_ |= others.bits_; }
  [[nodiscard]] constexpr bool has(Enum value) const { return has_any({value}); }
  [[nodiscard]] constexpr bool has_any(EnumSet others) const { return (bits_ & others.bits_) != 0; }
  [[nodiscard]] constexpr bool empty() const { return bits_ == 0; }

  [[nodiscard]] constexpr EnumSet without(EnumSet others) const {
    others.bits_ = bits_ & ~others.bits_;
    return others;
  }

 private:
  uint32_t bits_ = 0;
};

}  // namespace anyattn::core
