// A .safetensors file holds the header's length in eight bytes, a JSON header, and the tensors' bytes without gaps.
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "cli/failure.hpp"
#include "cli/files/formats.hpp"
#include "cli/files/header.hpp"

namespace anyattn::cli {
namespace {

constexpr size_t kLengthBytes = 8;
constexpr uint64_t kLargestHeader = 1 << 24;

using enum Element::Kind;
constexpr auto kElements = std::to_array<std::pair<std::string_view, Element>>({
    {"F64", {floating, 8}},
    {"F32", {floating, 4}},
    {"F16", {floating, 2}},
    {"BF16", {bfloat, 2}},
    {"F8_E4M3", {e4m3, 1}},
    {"I64", {signed_integer, 8}},
    {"I32", {signed_integer, 4}},
    {"I16", {signed_integer, 2}},
    {"I8", {signed_integer, 1}},
    {"U64", {unsigned_integer, 8}},
    {"U32", {unsigned_integer, 4}},
    {"U16", {unsigned_integer, 2}},
    {"U8", {unsigned_integer, 1}},
    {"BOOL", {boolean, 1}},
});

Element named_element(const nlohmann::json& dtype) {
  for (const auto& [name, element] : kElements) {
    if (dtype.is_string() && dtype.get<std::string>() == name) return element;
  }
  refuse("dtype {} is not F64, F32, F16, BF16, F8_E4M3, an integer or BOOL", dtype.dump());
}

std::string_view data_of(const nlohmann::json& entry, std::string_view all_data) {
  const Shape offsets = sizes_in(entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) refuse("data_offsets {} is not a range", shape_text(offsets));
  return part_of(all_data, offsets[0], offsets[1] - offsets[0], "its data");
}

void require_tiling(std::vector<std::string_view> parts, std::string_view all_data) {
  std::ranges::sort(parts, {}, [](std::string_view part) { return std::pair(part.data(), part.size()); });
  size_t covered = 0;
  for (const std::string_view part : parts) {
    if (part.data() != all_data.data() + covered) refuse("tensors overlap or leave a gap at data byte {}", covered);
    covered += part.size();
  }
  if (covered != all_data.size()) refuse("{} bytes follow the last tensor", all_data.size() - covered);
}

}  // namespace

bool is_safetensors(std::string_view file) { return file.size() > kLengthBytes && file[kLengthBytes] == '{'; }

Archive parse_safetensors(std::string_view file) {
  const uint64_t length = from_little_endian(part_of(file, 0, kLengthBytes, "the header's length"));
  if (length > kLargestHeader) refuse("the header claims {} bytes, but the limit is {}", length, kLargestHeader);
  const nlohmann::json header = parse_header(part_of(file, kLengthBytes, length, "the header"));
  if (!header.is_object()) refuse("the header is not a JSON object");

  const std::string_view all_data = file.substr(kLengthBytes + length);
  std::vector<std::string_view> parts;
  Archive archive;
  for (const auto& member : header.items()) {
    if (member.key() == "__metadata__") continue;
    parts.push_back(concerning("tensor " + member.key(), [&] { return data_of(member.value(), all_data); }));
    archive[member.key()] = [entry = member.value(), data = parts.back()] {
      StoredTensor tensor;
      tensor.element = named_element(entry.value("dtype", nlohmann::json()));
      tensor.shape = sizes_in(entry, "shape");
      tensor.data = data;
      tensor.require_size(data.size());
      return tensor;
    };
  }
  require_tiling(std::move(parts), all_data);
  return archive;
}

std::string safetensors_header(std::span<const NamedView> tensors) {
  auto entries = nlohmann::ordered_json::object();
  size_t offset = 0;
  for (const auto& [name, view] : tensors) {
    const auto* known =
        std::ranges::find(kElements, element_of(view.dtype()), &decltype(kElements)::value_type::second);
    const size_t end = offset + view.element_count() * size_of(view.dtype());
    entries[name] = {{"dtype", known->first}, {"shape", view.shape()}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string header = entries.dump();
  header.resize((header.size() + kLengthBytes - 1) / kLengthBytes * kLengthBytes, ' ');  // This aligns the data.
  return to_little_endian(header.size(), kLengthBytes) + header;
}

}  // namespace anyattn::cli
