#include "testkit/encoding.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "testkit/parallel.hpp"

namespace anyattn::testkit {
namespace {

// e4m3 has a sign, four bits of exponent with a bias of 7, and three of fraction.
constexpr unsigned kE4m3Sign = 0x80;
constexpr unsigned kE4m3Nan = 0x7f;

float e4m3_value(unsigned code) {
  static const std::array<float, kE4m3Sign> sizes = [] {
    std::array<float, kE4m3Sign> table{};
    for (int size = 0; size < std::ssize(table); ++size) {
      const auto fraction = static_cast<float>(size % 8);
      table[size] = size < 8 ? std::ldexp(fraction, -9) : std::ldexp(8 + fraction, size / 8 - 10);
    }
    table[kE4m3Nan] = std::numeric_limits<float>::quiet_NaN();
    return table;
  }();
  return code < kE4m3Sign ? sizes[code] : -sizes[code - kE4m3Sign];
}

std::byte e4m3_code(float value) {
  const unsigned sign = std::signbit(value) ? kE4m3Sign : 0;
  if (std::isnan(value)) return static_cast<std::byte>(sign | kE4m3Nan);
  const float size = std::min(std::abs(value), 448.0F);
  const int exponent = std::ilogb(std::max(size, 0x1p-6F));
  // There are 8 to 16 steps in a normal number. The 16th carries into the exponent.
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(size, 3 - exponent)));
  return static_cast<std::byte>(sign | static_cast<unsigned>(8 * (exponent + 6) + steps));
}

// An element means d times its code, which in q4_0 is its nibble less 8.
struct Block {
  float d = 0;
  std::array<int, kBlockElements> codes{};
};

constexpr int64_t kHalfBlock = kBlockElements / 2;
constexpr int64_t kStepBytes = 2;

void store(const Block& block, Format format, std::byte* bytes) {
  uint16_t d = 0;
  convert(&block.d, DType::f32, &d, DType::f16, 1);
  std::memcpy(bytes, &d, kStepBytes);
  for (int64_t index = 0; index < (format == Format::q8_0 ? kBlockElements : kHalfBlock); ++index) {
    const int code = block.codes[index];
    bytes[kStepBytes + index] =
        static_cast<std::byte>(format == Format::q8_0 ? code : code + 8 + 16 * (block.codes[index + kHalfBlock] + 8));
  }
}

void load(const std::byte* bytes, Format format, std::span<float> values) {
  uint16_t bits = 0;
  std::memcpy(&bits, bytes, kStepBytes);
  float d = 0;
  convert(&bits, DType::f16, &d, DType::f32, 1);
  const auto code_at = [&](int64_t index) -> int {
    if (format == Format::q8_0) return std::to_integer<int8_t>(bytes[kStepBytes + index]);
    const auto pair = std::to_integer<int>(bytes[kStepBytes + index % kHalfBlock]);
    return (index < kHalfBlock ? pair % 16 : pair / 16) - 8;
  };
  for (int64_t index = 0; index < kBlockElements; ++index) values[index] = d * static_cast<float>(code_at(index));
}

// Returns the first value of the greatest magnitude.
float extreme_of(std::span<const float> values) {
  float extreme = 0;
  for (const float value : values) {
    if (std::abs(value) > std::abs(extreme)) extreme = value;
  }
  return extreme;
}

Block block_of_all_codes(std::span<const float> values, Format format) {
  if (std::ranges::any_of(values, [](float value) { return std::isnan(value); }))
    return {.d = std::numeric_limits<float>::quiet_NaN()};
  const int half_range = format == Format::q8_0 ? 128 : 8;
  Block block{.d = -extreme_of(values) / static_cast<float>(half_range)};
  if (block.d == 0) return block;
  std::ranges::transform(values, block.codes.begin(), [&](float value) {
    return std::min(static_cast<int>(std::nearbyint(value / block.d)), half_range - 1);
  });
  return block;
}

Block block_of_ggml(std::span<const float> values, Format format) {
  const float extreme = extreme_of(values);
  Block block{.d = format == Format::q8_0 ? std::abs(extreme) / 127 : extreme / -8};
  const float inverse = block.d == 0 ? 0 : 1 / block.d;
  std::ranges::transform(values, block.codes.begin(), [&](float value) {
    const float product = value * inverse;
    if (format == Format::q8_0) return static_cast<int>(std::round(product));
    return std::min(static_cast<int>(product + 8.5F), 15) - 8;
  });
  return block;
}

std::vector<std::byte> encoded_with(const Encoding& encoding, std::span<const float> values,
                                    Block (*block_of)(std::span<const float>, Format)) {
  std::vector<std::byte> bytes(encoding.bytes_of(std::ssize(values)));
  if (encoding.has_blocks()) {
    for (int64_t first = 0; first + kBlockElements <= std::ssize(values); first += kBlockElements) {
      store(block_of(values.subspan(first, kBlockElements), encoding.format), encoding.format,
            &bytes[encoding.bytes_of(first)]);
    }
  } else if (encoding.dtype == DType::e4m3) {
    std::ranges::transform(values, bytes.begin(), e4m3_code);
  } else {
    convert(values.data(), DType::f32, bytes.data(), encoding.dtype, values.size());
  }
  return bytes;
}

}  // namespace

int64_t Encoding::bytes_of(int64_t elements) const {
  if (!has_blocks()) return elements * static_cast<int64_t>(size_of(dtype));
  return elements / kBlockElements * (kStepBytes + (format == Format::q8_0 ? kBlockElements : kHalfBlock));
}

std::string Encoding::name() const {
  if (!has_blocks()) return name_of(dtype);
  return format == Format::q8_0 ? "q8_0" : "q4_0";
}

std::vector<std::byte> encoded(const Encoding& encoding, std::span<const float> values) {
  return encoded_with(encoding, values, block_of_all_codes);
}

std::vector<std::byte> encoded_as_appended(const Encoding& encoding, std::span<const float> values) {
  return encoded_with(encoding, values, block_of_ggml);
}

void decode(const Encoding& encoding, const std::byte* bytes, std::span<float> values) {
  if (encoding.has_blocks()) {
    for (int64_t first = 0; first + kBlockElements <= std::ssize(values); first += kBlockElements)
      load(bytes + encoding.bytes_of(first), encoding.format, values.subspan(first, kBlockElements));
  } else if (encoding.dtype == DType::e4m3) {
    for (float& value : values) value = e4m3_value(std::to_integer<unsigned>(*bytes++));
  } else {
    convert(bytes, encoding.dtype, values.data(), DType::f32, values.size());
  }
}

void round_to(const Encoding& encoding, std::span<float> values) {
  constexpr int64_t kChunk = 1 << 16;
  if (encoding == DType::f32) return;
  const int64_t count = std::ssize(values);
  parallel_for((count + kChunk - 1) / kChunk, [&](int64_t chunk) {
    const std::span<float> part = values.subspan(chunk * kChunk, std::min(kChunk, count - chunk * kChunk));
    decode(encoding, encoded(encoding, part).data(), part);
  });
}

}  // namespace anyattn::testkit
