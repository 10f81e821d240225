// Converts a file's elements to the library's. Each function throws a Refusal rather than change a value's meaning.
#pragma once

#include <anyattn/view.hpp>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "cli/files/stored_tensor.hpp"

namespace anyattn::cli {

// This says what becomes of a finite value that is too large for the new type.
enum class Overflow : uint8_t { refuse, saturate };

void require_float(const Element& element);

// Returns the library's dtype for a float element: its own, or f32 for float64.
DType float_dtype(const Element& element);

// The results keep the file's order of elements.
std::vector<float> decode_f32(const StoredTensor& tensor, Overflow overflow);
std::vector<std::byte> decode_floats(const StoredTensor& tensor, DType dtype, Overflow overflow);
std::vector<int32_t> decode_integers(const StoredTensor& tensor);
std::vector<std::byte> decode_booleans(const StoredTensor& tensor);

}  // namespace anyattn::cli
