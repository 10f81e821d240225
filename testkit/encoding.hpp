// Turns floats into the bytes in which a device gets them, and back. e4m3 and the blocks are written here from their
// definitions, apart from the library's own code.
#pragma once

#include <anyattn/options.hpp>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace anyattn::testkit {

inline constexpr int64_t kBlockElements = 32;

// An Encoding is a dtype of plain elements, or a format of blocks. It does not include an e4m3 operand's scale.
struct Encoding {
  // NOLINTBEGIN(google-explicit-constructor): either one is a whole encoding
  constexpr Encoding(DType plain) : dtype(plain), format(Format::by_dtype) {}
  constexpr Encoding(Format blocks) : dtype(DType::u8), format(blocks) {}
  // NOLINTEND(google-explicit-constructor)

  bool operator==(const Encoding&) const = default;
  [[nodiscard]] bool has_blocks() const { return format != Format::by_dtype; }
  [[nodiscard]] bool is_quantised() const { return has_blocks() || dtype == DType::e4m3; }
  [[nodiscard]] int64_t bytes_of(int64_t elements) const;
  [[nodiscard]] std::string name() const;

  DType dtype;
  Format format;
};

inline constexpr std::array<Encoding, 3> kQuantised = {DType::e4m3, Format::q8_0, Format::q4_0};

// Rounds to nearest even, and saturates in e4m3. A block's extreme element takes the lowest code, so that every code
// and both signs of d occur. Values that came from decode() are kept exactly.
std::vector<std::byte> encoded(const Encoding& encoding, std::span<const float> values);

// This differs from encoded() in that blocks are those of ggml's reference quantiser.
std::vector<std::byte> encoded_as_appended(const Encoding& encoding, std::span<const float> values);

void decode(const Encoding& encoding, const std::byte* bytes, std::span<float> values);

// Replaces the values with what their encoding means.
void round_to(const Encoding& encoding, std::span<float> values);

}  // namespace anyattn::testkit
