#include "cli/files/stored_tensor.hpp"

#include <fmt/format.h>

#include <bit>

#include "cli/failure.hpp"

namespace anyattn::cli {

static_assert(std::endian::native == std::endian::little, "files are read and written without swapping native bytes");

std::string Element::name() const {
  switch (kind) {
    case Kind::floating: return fmt::format("float{}", 8 * bytes);
    case Kind::bfloat: return "bfloat16";
    case Kind::e4m3: return "float8_e4m3fn";
    case Kind::signed_integer: return fmt::format("int{}", 8 * bytes);
    case Kind::unsigned_integer: return fmt::format("uint{}", 8 * bytes);
    case Kind::opaque: return fmt::format("void{}", 8 * bytes);
    default: return "bool";
  }
}

Element element_of(DType dtype) {
  switch (dtype) {
    case DType::f32:
    case DType::f16: return {Element::Kind::floating, size_of(dtype)};
    case DType::bf16: return {Element::Kind::bfloat, size_of(dtype)};
    case DType::e4m3: return {Element::Kind::e4m3, size_of(dtype)};
    case DType::u8: return {Element::Kind::unsigned_integer, size_of(dtype)};
    case DType::boolean: return {Element::Kind::boolean, size_of(dtype)};
    default: return {Element::Kind::signed_integer, size_of(dtype)};
  }
}

uint64_t StoredTensor::bits(size_t index) const {
  const std::string_view bytes = data.substr(index * element.bytes, element.bytes);
  if (!big_endian) return from_little_endian(bytes);
  uint64_t value = 0;
  for (const char byte : bytes) value = value << 8U | static_cast<uint8_t>(byte);
  return value;
}

void StoredTensor::require_size(uint64_t bytes) const {
  uint64_t needed = element.bytes;
  for (const int64_t extent : shape) {
    if (extent != 0 && needed > UINT64_MAX / extent) refuse("shape {} is impossibly large", shape_text(shape));
    needed *= extent;
  }
  if (needed == bytes) return;
  refuse("{} of shape {} needs {} bytes, but has {}{}", element.name(), shape_text(shape), needed, bytes,
         needed > bytes ? "; is the file truncated?" : "");
}

std::string_view part_of(std::string_view file, uint64_t offset, uint64_t size, std::string_view what) {
  if (offset > file.size() || size > file.size() - offset) {
    refuse("{} needs {} bytes from byte {}, but there are only {} in all; is the file truncated?", what, size, offset,
           file.size());
  }
  return file.substr(offset, size);
}

uint64_t from_little_endian(std::string_view bytes) {
  uint64_t value = 0;
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

std::string to_little_endian(uint64_t value, size_t bytes) { return {reinterpret_cast<const char*>(&value), bytes}; }

}  // namespace anyattn::cli
