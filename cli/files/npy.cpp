// NumPy's .npy file, in versions 1 to 3, holds a magic string, the version, the header's length, a Python dict, and the
// data.
#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "cli/failure.hpp"
#include "cli/files/formats.hpp"
#include "cli/files/header.hpp"

namespace anyattn::cli {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

// Translates just the Python literals that a header holds: plain strings, booleans, and tuples of integers.
std::string python_to_json(std::string_view literal) {
  std::string json;
  bool quoted = false;
  for (const char letter : literal) {
    if (letter == '\'' || letter == '"') {
      quoted = !quoted;
      json += '"';
    } else if (quoted) {
      json += letter;
    } else if (letter == ')' || letter == '}') {
      if (json.ends_with(',')) json.pop_back();
      json += letter == ')' ? ']' : '}';
    } else {
      switch (letter) {
        case '(': json += '['; break;
        case 'T': json += 't'; break;
        case 'F': json += 'f'; break;
        case 'L':  // This is Python 2's suffix for long integers.
        case '\t':
        case '\n':
        case '\r':
        case ' ': break;
        default: json += letter;
      }
    }
  }
  return json;
}

nlohmann::json parse_dict(std::string_view literal) {
  try {
    const nlohmann::json header = parse_header(python_to_json(literal));
    return header.is_object() ? header : nlohmann::json::object();
  } catch (const Refusal&) {
    refuse("the header is not the Python dict of a .npy file");
  }
}

Element described_element(const std::string& descr) {
  using enum Element::Kind;
  constexpr std::array kCodes = {std::pair{'f', floating}, std::pair{'i', signed_integer},
                                 std::pair{'u', unsigned_integer}, std::pair{'b', boolean}};
  const std::string type = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  for (const auto& [code, kind] : kCodes) {
    for (const size_t bytes : {1, 2, 4, 8}) {
      const bool exists = kind == boolean ? bytes == 1 : kind != floating || bytes > 1;
      if (exists && type == fmt::format("{}{}", code, bytes)) return {kind, bytes};
    }
  }
  if (type == "V1") return {opaque, 1};
  if (type == "V2") return {opaque, 2};
  refuse("dtype {} is not a float, an integer or bool{}", descr,
         type == "O" ? "; save several arrays with numpy.savez" : "");
}

// Returns the tensor that the header describes. Its data is whatever follows the header.
StoredTensor described_tensor(std::string_view file) {
  if (!is_npy(file)) refuse("it does not begin as a .npy file does");
  const uint64_t version = from_little_endian(part_of(file, kMagic.size(), 1, "the version"));
  if (version < 1 || version > 3) refuse(".npy version {} is not one of 1, 2 and 3", version);
  const size_t length_at = kMagic.size() + 2;
  const size_t length_bytes = version == 1 ? 2 : 4;
  const uint64_t length = from_little_endian(part_of(file, length_at, length_bytes, "the header's length"));
  if (length > kLargestNpyHeader) refuse("the header claims {} bytes, but the limit is {}", length, kLargestNpyHeader);
  const nlohmann::json header = parse_dict(part_of(file, length_at + length_bytes, length, "the header"));

  const nlohmann::json descr = header.value("descr", nlohmann::json());
  const nlohmann::json fortran_order = header.value("fortran_order", nlohmann::json());
  if (!descr.is_string()) refuse("dtype {} is not a float, an integer or bool", descr.dump());
  if (!fortran_order.is_boolean()) refuse("the header has no fortran_order");
  StoredTensor tensor;
  tensor.element = described_element(descr.get<std::string>());
  tensor.shape = sizes_in(header, "shape");
  tensor.data = file.substr(length_at + length_bytes + length);
  tensor.big_endian = descr.get<std::string>().starts_with('>');
  tensor.column_major = fortran_order.get<bool>();
  return tensor;
}

}  // namespace

bool is_npy(std::string_view file) { return file.starts_with(kMagic); }

void require_npy_of_size(std::string_view start, uint64_t size) {
  const StoredTensor tensor = described_tensor(start);
  tensor.require_size(size - (start.size() - tensor.data.size()));
}

StoredTensor parse_npy(std::string_view file) {
  StoredTensor tensor = described_tensor(file);
  tensor.require_size(tensor.data.size());
  return tensor;
}

std::string npy_header(const View& tensor) {
  constexpr size_t kAlignment = 64;
  const std::string start = std::string(kMagic) + '\1' + '\0';
  std::string dict = fmt::format("{{'descr': '<f{}', 'fortran_order': False, 'shape': (", size_of(tensor.dtype()));
  for (const int64_t extent : tensor.shape()) dict += fmt::format("{}, ", extent);
  dict += ")}";
  dict.append(kAlignment - 1 - (start.size() + 2 + dict.size()) % kAlignment, ' ') += '\n';
  return start + to_little_endian(dict.size(), 2) + dict;
}

}  // namespace anyattn::cli
