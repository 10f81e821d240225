// Describes a tensor as a file holds it. The parsers take a file's bytes, trust none of them, and throw a Refusal.
#pragma once

#include <anyattn/view.hpp>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace anyattn::cli {

struct Element {
  // An opaque element is bytes whose type the file does not record.
  enum class Kind : uint8_t { floating, bfloat, e4m3, signed_integer, unsigned_integer, boolean, opaque };

  Kind kind;
  size_t bytes;

  bool operator==(const Element&) const = default;
  [[nodiscard]] bool is_float() const { return kind == Kind::floating || kind == Kind::bfloat; }
  [[nodiscard]] bool is_integer() const { return kind == Kind::signed_integer || kind == Kind::unsigned_integer; }

  // Returns NumPy's name for it, such as "float64".
  [[nodiscard]] std::string name() const;
};

Element element_of(DType dtype);

struct StoredTensor {
  Element element{};
  Shape shape;
  std::string_view data;
  bool big_endian = false;
  bool column_major = false;
  std::shared_ptr<const std::string> unzipped;  // This owns `data` where that comes from a zip archive.

  [[nodiscard]] size_t count() const { return data.size() / element.bytes; }

  // Returns the element's bits, widened with zeros.
  [[nodiscard]] uint64_t bits(size_t index) const;

  // Refuses data of another size than the shape needs.
  void require_size(uint64_t bytes) const;
};

// Each tensor is read only on request, so that unrelated ones cost nothing and may have any type.
using Archive = std::map<std::string, std::function<StoredTensor()>>;

// Returns bytes [offset, offset + size) of a file, which is refused as truncated if it lacks them.
std::string_view part_of(std::string_view file, uint64_t offset, uint64_t size, std::string_view what);

uint64_t from_little_endian(std::string_view bytes);
std::string to_little_endian(uint64_t value, size_t bytes);

}  // namespace anyattn::cli
