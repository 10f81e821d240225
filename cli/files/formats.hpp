// Reads and writes the formats of tensor files.
#pragma once

#include <anyattn/view.hpp>
#include <span>
#include <string>
#include <string_view>

#include "cli/files/stored_tensor.hpp"

namespace anyattn::cli {

// Formats are told apart by their first bytes, whatever the file's name.
bool is_npy(std::string_view file);
bool is_npz(std::string_view file);
bool is_safetensors(std::string_view file);

// The results point into `file`.
StoredTensor parse_npy(std::string_view file);
Archive parse_npz(std::string_view file);
Archive parse_safetensors(std::string_view file);

inline constexpr uint64_t kLargestNpyHeader = 1 << 16;

// Refuses a .npy file of `size` bytes by its start alone, which must hold the header.
void require_npy_of_size(std::string_view start, uint64_t size);

struct NamedView {
  std::string name;
  View view;
};

// These return what goes before the row-major data of these tensors. .npy takes f32 and f16, and .safetensors bf16 too.
std::string npy_header(const View& tensor);
std::string safetensors_header(std::span<const NamedView> tensors);

}  // namespace anyattn::cli
