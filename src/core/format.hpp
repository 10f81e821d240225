// These are the formats in which k and v can be stored. A kernel is refused a format until it opts in.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/dtype.hpp"
#include "core/enum_set.hpp"
#include "rules/formats.h"

namespace anyattn::core {

enum class Format : uint8_t { f32, f16, bf16, e4m3, q8_0, q4_0 };

using Formats = EnumSet<Format>;

// A row is a run of blocks, each of which can be decoded on its own.
struct FormatTraits {
  Format format;
  const char* name;
  DType stored_as;  // The caller's tensor has this dtype.
  int block_elements;
  int block_bytes;

  [[nodiscard]] constexpr int64_t bytes_of(int64_t elements) const { return elements / block_elements * block_bytes; }
  [[nodiscard]] constexpr int64_t elements_in(int64_t bytes) const { return bytes / block_bytes * block_elements; }
  [[nodiscard]] constexpr bool is_quantised() const { return !is_float(stored_as); }
  [[nodiscard]] constexpr bool has_blocks() const { return block_elements > 1; }
};

inline constexpr std::array kFormats = {
    FormatTraits{Format::f32, "f32", DType::f32, 1, 4},
    FormatTraits{Format::f16, "f16", DType::f16, 1, 2},
    FormatTraits{Format::bf16, "bf16", DType::bf16, 1, 2},
    FormatTraits{Format::e4m3, "e4m3", DType::e4m3, 1, 1},
    FormatTraits{Format::q8_0, "q8_0", DType::u8, rules::kBlockElements, rules::kQ8BlockBytes},
    FormatTraits{Format::q4_0, "q4_0", DType::u8, rules::kBlockElements, rules::kQ4BlockBytes},
};

constexpr const FormatTraits& traits_of(Format format) { return kFormats[static_cast<size_t>(format)]; }

}  // namespace anyattn::core
